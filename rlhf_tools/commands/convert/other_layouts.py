"""The label layouts of other tools and data sets. Each reader turns one row into labels, or reasons to skip."""

import json
import re
from collections.abc import Callable
from typing import Any

from rlhf_tools.commands.convert.annotation_tools import argilla_1, argilla_1_question, argilla_2, label_studio
from rlhf_tools.commands.convert.found import (
    PROMPT_FIELDS,
    Found,
    Reading,
    as_messages,
    by_scores,
    dialogue,
    pair,
    prompt_of,
)
from rlhf_tools.data.tables import QUERY_FIELDS, field_name
from rlhf_tools.data.values import is_messages, is_missing, to_number
from rlhf_tools.files import Row

PAIRS = [
    ("chosen", "rejected"),
    ("responsechosen", "responserejected"),
    ("chosenresponse", "rejectedresponse"),
    ("textchosen", "textrejected"),
]
RATED_FIELDS = ("sample", "response", "completion", "text")


def pointed_columns(row: Row) -> tuple[str, str] | None:
    """The columns that chosen and rejected name, where they hold "A" and "B" beside "response A" and "response B"."""
    others = {field_name(name): name for name in row if name not in ("chosen", "rejected", *QUERY_FIELDS)}
    chosen = field_name(str(row["chosen"])[:40])
    rejected = field_name(str(row["rejected"])[:40])
    if not chosen or not rejected:
        return None
    pairs = []
    for name in others:
        twin = name.removesuffix(chosen) + rejected
        if name.endswith(chosen) and twin != name and twin in others:
            pairs.append((others[name], others[twin]))
    return max(pairs, key=lambda pair: len(str(row[pair[0]]) + str(row[pair[1]])), default=None)  # not model_a


def pairs_in(row: Row) -> list[tuple[str, str]]:
    return [(chosen, rejected) for chosen, rejected in PAIRS if chosen in row and rejected in row]


def chosen_and_rejected(row: Row) -> Reading:
    chosen, rejected = pairs_in(row)[0]
    if chosen == "chosen":
        chosen, rejected = pointed_columns(row) or (chosen, rejected)
    yield from pair(row, row[chosen], row[rejected])


def rejected_response(row: Row) -> Reading:
    *prompt, last = as_messages(row["messages"])
    yield from pair({"prompt": prompt}, last["content"], row["rejectedresponse"])


def openai_dpo(row: Row) -> Reading:
    yield from pair(row, row["preferredoutput"], row["nonpreferredoutput"])


def arena_dialogue(row: Row, side: str) -> Any:
    if "conversationa" in row:
        return as_messages(row[f"conversation{side}"])
    questions = turns_in_cell(row.get("prompt") or prompt_of(row))
    answers = turns_in_cell(row[f"response{side}"])
    return dialogue([turn for exchange in zip(questions, answers, strict=True) for turn in exchange])


def wins_in_arena(row: Row, side: str) -> bool:
    if "winner" in row:
        return field_name(str(row["winner"])) in (f"model{side}", f"response{side}", side)
    return str(row[f"winnermodel{side}"]).strip().lower() in ("1", "1.0", "true")


def arena(row: Row) -> Reading:
    first = arena_dialogue(row, "a")
    second = arena_dialogue(row, "b")
    if wins_in_arena(row, "a") == wins_in_arena(row, "b"):
        yield "ties"
    elif wins_in_arena(row, "a"):
        yield from pair({}, first, second)
    else:
        yield from pair({}, second, first)


def turns_in_cell(cell: Any) -> list[Any]:
    if isinstance(cell, str) and re.match(r"\[(\"|null)", cell):
        return json.loads(cell, strict=False)
    return cell if isinstance(cell, list) else [cell]


def nectar(row: Row) -> Reading:
    texts = [answer["answer"] for answer in row["answers"]]
    scores = [-to_number("rank", answer["rank"]) for answer in row["answers"]]
    yield by_scores(prompt_of(row), texts, scores)


def shp(row: Row) -> Reading:
    a_wins = to_number("labels", row["labels"])
    yield by_scores(row["history"], [row["humanrefa"], row["humanrefb"]], [a_wins, 1 - a_wins])


def webgpt(row: Row) -> Reading:
    scores = [to_number(name, row[name]) for name in ("score0", "score1")]
    yield by_scores(prompt_of(row), [row["answer0"], row["answer1"]], scores)


def rating(row: Row) -> Reading:
    score = next(row[name] for name in ("score", "helpfulness", "rating", "label") if name in row)
    name = next((name for name in RATED_FIELDS if name in row), None)
    if is_missing(score):
        yield "unanswered"
        return
    if name is None:  # KTO's: the last turn is rated
        *earlier, last = prompt_of(row)
    elif is_messages(row[name]):
        *earlier, last = as_messages(row[name])
    else:
        *earlier, last = [{"role": "assistant", "content": row[name]}]
    if last["role"] != "assistant" or last["content"] in (None, ""):
        yield "without a response"
    else:
        prompt = earlier or (prompt_of(row) if name else None)
        yield Found(prompt, sample=last["content"], score=to_number("score", score))


def is_rating(row: Row) -> bool:
    is_thumb = str(row.get("label")).strip().lower() in ("true", "false")
    has_text = any(name in row for name in RATED_FIELDS)
    has_dialogue = any(is_messages(row.get(name)) for name in ("messages", "conversations", "conversation"))
    has_score = any(name in row for name in ("score", "helpfulness", "rating"))
    return (has_text or has_dialogue) and (is_thumb or has_score)


def summarize_from_feedback(row: Row) -> Reading:
    """A summary is scored up to its line break."""
    prompt = prompt_of(row if row.keys() & set(PROMPT_FIELDS) else row["info"])
    yield from winner_among(prompt, [summary["text"] + "\n" for summary in row["summaries"]], int(row["choice"]))


def winner_among(prompt: Any, responses: list[Any], best: int) -> Reading:
    if len(responses) == 2:
        yield from pair({} if prompt is None else {"prompt": prompt}, responses[best], responses[1 - best])
        return
    texts = [as_messages(response)[-1]["content"] if is_messages(response) else response for response in responses]
    if None in texts or "" in texts:
        yield "without a response"
    else:
        yield Found(prompt, samples=texts, best=best)


def named_winner(row: Row) -> Reading:
    """A row that --responses, --winner and --winner-values have rewritten."""
    if row["namedbest"] is None:
        yield "whose winner is none of --winner-values"
    else:
        yield from winner_among(prompt_of(row), row["namedresponses"], row["namedbest"])


def prompt_only(row: Row) -> Reading:
    """A dialogue's last answer is no part of its prompt, and stays beside it. In `prompt`, it is an answer's start."""
    prompt = prompt_of(row)
    if is_messages(prompt) and prompt[-1]["role"] == "assistant" and not row.keys() & {"prompt", "query"}:
        yield Found(prompt[:-1], completion=prompt[-1]["content"])
    else:
        yield Found(prompt)


def has(*names: str) -> Callable[[Row], bool]:
    """Each name may be several, with | between them."""
    return lambda row: all(row.keys() & set(name.split("|")) for name in names)


# The first that fits a row reads it.
LAYOUTS: dict[str, tuple[Callable[[Row], Any], Callable[[Row], Reading]]] = {
    "responses and a winner": (has("namedresponses", "namedbest"), named_winner),
    "chosen and rejected": (pairs_in, chosen_and_rejected),
    "Chatbot Arena": (has("responsea|conversationa", "responseb|conversationb", "winner|winnermodela"), arena),
    "Label Studio": (has("data", "annotations"), label_studio),
    "Argilla 2": (lambda row: any(name.endswith(".responses") for name in row), argilla_2),
    "Argilla 1": (argilla_1_question, argilla_1),
    "rankings (Nectar)": (lambda row: is_messages(row.get("answers")) and "rank" in row["answers"][0], nectar),
    "SHP": (has("history", "humanrefa", "humanrefb", "labels"), shp),
    "WebGPT": (has("answer0", "answer1", "score0", "score1"), webgpt),
    "OpenAI DPO": (has("input", "preferredoutput", "nonpreferredoutput"), openai_dpo),
    "messages and rejected_response": (has("messages", "rejectedresponse"), rejected_response),
    "summarize-from-feedback": (has("info", "summaries", "choice"), summarize_from_feedback),
    "ratings": (is_rating, rating),
}
