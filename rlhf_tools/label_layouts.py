"""The label layouts of other tools and data sets. Each reader turns one row into labels, or reasons to skip."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rlhf_tools.errors import UserError
from rlhf_tools.extras.layouts import is_messages, pointed_columns, to_number
from rlhf_tools.extras.tables import Row, field_name

# In order of precedence. All names are without case, spaces, hyphens and underscores.
PROMPT_FIELDS = (
    *("prompt", "query", "instruction", "question", "problem", "turns", "conversations", "messages", "conversation"),
    *("history", "input", "post", "article", "context"),
)
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
PAIRS = [(f"{a}chosen{b}", f"{a}rejected{b}") for a, b in (("", ""), ("response", ""), ("", "response"), ("text", ""))]
TOOLS = "it has tools or tool calls, which are not read. Remove such rows, or write them out as text"
SPEAKER = r"\n\n(Human|Assistant):"


@dataclass
class Found:
    """A prompt, as text or messages, with a preference or a rating."""

    prompt: Any
    chosen: Any = None
    rejected: Any = None
    sample: Any = None
    score: float | None = None
    samples: list[Any] | None = None  # more than two responses
    best: int | None = None


Reading = Iterator[Found | str]


def as_messages(turns: list[Any]) -> list[Row]:
    """With `role` and `content`, whichever way the file names them."""
    messages = []
    for turn in turns:
        role, content = str(turn.get("role", turn.get("from"))).lower(), turn.get("content", turn.get("value"))
        if isinstance(content, list) and all(part.get("type") == "text" for part in content):
            content = "".join(part["text"] for part in content)
        if turn.get("tool_calls") or turn.get("function_call") or role in ("tool", "function_call", "observation"):
            raise UserError(TOOLS)
        if not isinstance(content, str):
            raise UserError(f"the message {str(turn)[:60]!r} holds no text")
        messages.append({"role": ROLES.get(role, role), "content": content})
    return messages


def dialogue(turns: list[str | None]) -> list[Row]:
    return [{"role": ("user", "assistant")[index % 2], "content": turn or ""} for index, turn in enumerate(turns)]


def prompt_of(row: Row) -> Any:
    """None if no column holds one."""
    if row.get("tools"):
        raise UserError(TOOLS)
    name = next((name for name in PROMPT_FIELDS if row.get(name) not in (None, "", [])), None)
    if name is None:
        return "" if row.keys() & set(PROMPT_FIELDS) else None
    prompt = row[name]
    if isinstance(prompt, dict):  # WebGPT, OpenAI
        prompt = prompt.get("full_text") or prompt.get("messages")
    if name == "turns" and isinstance(prompt, list) and isinstance(prompt[0], str):
        prompt = prompt[0]  # the later turns follow answers that the file does not have
    if is_messages(prompt):
        messages = as_messages(prompt)
    elif isinstance(prompt, str | int | float):
        details = [row.get(extra) for extra in ("input", "context") if name in ("instruction", "question")]
        text = "\n".join(str(part) for part in (prompt, *details) if isinstance(part, str | int | float) and part != "")
        earlier = row["history"] if name != "history" and isinstance(row.get("history"), list) else []
        turns = [*(turn for exchange in earlier for turn in exchange), text]
        if len(turns) == 1 and not row.get("system"):
            return text
        messages = dialogue(turns)
    else:
        raise UserError(
            f"{name} is neither text nor messages. Name its column with --prompt, or build it with --template"
        )
    needs_system = row.get("system") and messages[0]["role"] != "system"
    return [{"role": "system", "content": row["system"]}, *messages] if needs_system else messages


def by_scores(prompt: Any, responses: list[Any], scores: list[float]) -> Found | str:
    """The best against the worst."""
    if len(set(scores)) < 2:
        return "ties"
    return Found(prompt, responses[scores.index(max(scores))], responses[scores.index(min(scores))])


def split_transcript(text: str) -> tuple[str, str]:
    """Before and after the last "Assistant:"."""
    before, speaker, response = text.rpartition("\n\nAssistant:")
    return before + speaker, response


def pair(row: Row, chosen: Any, rejected: Any) -> Reading:
    prompt = prompt_of(row)
    chosen, rejected = ([x] if isinstance(x, dict) else x for x in (chosen, rejected))
    if chosen in (None, "", []) or rejected in (None, "", []):
        yield "without a response"
    elif is_messages(chosen) and is_messages(rejected):
        chosen, rejected = as_messages(chosen), as_messages(rejected)
        if chosen[:-1] != rejected[:-1]:
            yield "whose conversations differ before the last message"
        else:  # where the messages repeat the prompt, they are the fuller account
            yield Found(chosen[:-1] or prompt, chosen[-1]["content"], rejected[-1]["content"])
    elif not all(isinstance(x, str | int | float) for x in (chosen, rejected)):
        raise UserError("chosen and rejected must both be text, or both messages")
    elif prompt is not None:
        yield Found(prompt, str(chosen), str(rejected))
    elif all("\n\nAssistant:" in text for text in (chosen, rejected)):  # HH
        (prompt, chosen), (other, rejected) = split_transcript(chosen), split_transcript(rejected)
        yield (
            Found(prompt, chosen, rejected) if prompt == other else "whose conversations differ before the last message"
        )
    else:
        if others := [k for k, v in row.items() if isinstance(v, str) and " " in v and v not in (chosen, rejected)]:
            raise UserError(f"the prompt may be in {others}. Name its column with --prompt, or pass --prompt ''")
        shared = os.path.commonprefix([chosen, rejected])
        prompt = shared[: max(0, shared.rfind(" "), shared.rfind("\n"))]  # a word is never split
        yield Found(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def chosen_and_rejected(row: Row) -> Reading:
    names = next(names for names in PAIRS if row.keys() >= set(names))
    names = (names == PAIRS[0] and pointed_columns(row)) or names
    yield from pair(row, row[names[0]], row[names[1]])


def rejected_response(row: Row) -> Reading:
    *prompt, last = as_messages(row["messages"])
    yield from pair({"prompt": prompt}, last["content"], row["rejectedresponse"])


def openai_dpo(row: Row) -> Reading:
    yield from pair(row, row["preferredoutput"], row["nonpreferredoutput"])


def arena(row: Row) -> Reading:
    if "conversationa" in row:
        sides = [as_messages(row["conversationa"]), as_messages(row["conversationb"])]
    else:
        asked, *answers = map(turns_in_cell, (row.get("prompt") or prompt_of(row), row["responsea"], row["responseb"]))
        sides = [dialogue([text for turn in zip(asked, side, strict=True) for text in turn]) for side in answers]
    if "winner" in row:
        wins = [field_name(str(row["winner"])) in (f"model{side}", f"response{side}", side) for side in "ab"]
    else:
        wins = [str(row[f"winnermodel{side}"]).strip().lower() in ("1", "1.0", "true") for side in "ab"]
    yield from ["ties"] if wins[0] == wins[1] else pair({}, sides[wins[1]], sides[wins[0]])


def turns_in_cell(cell: Any) -> list[Any]:
    is_json = isinstance(cell, str) and re.match(r"\[(\"|null)", cell)
    return json.loads(cell, strict=False) if is_json else cell if isinstance(cell, list) else [cell]


def label_studio(row: Row) -> Reading:
    data = {field_name(name): value for name, value in row["data"].items()}
    if not row["annotations"]:
        yield "unanswered"
    for annotation in row["annotations"]:
        results = [result for result in annotation.get("result") or [] if result.get("type") == "pairwise"]
        if annotation.get("was_cancelled"):
            yield "cancelled"
        elif not results and annotation.get("result"):
            raise UserError("only Label Studio's pairwise results are read")
        elif not results or results[0]["value"].get("selected") not in ("left", "right"):
            yield "unanswered"
        else:
            # `to_name` names the left side, or both. The right one is the field whose name is most like it.
            left, _, right = field_name(results[0].get("to_name", "")).partition(",")
            alike = [name for name in data if name[:-1] == left[:-1] and name != left]
            if left not in data or not (right in data or len(alike) == 1):
                raise UserError(f"it is not clear which two of {list(data)} were compared")
            sides = [data[left], data[right or alike[0]]]
            is_right = results[0]["value"]["selected"] == "right"
            yield from pair(data, sides[is_right], sides[not is_right])


def ranking_answer(row: Row, status: str, ranks: dict[str, float]) -> Found | str:
    if status != "submitted":
        return {"draft": "drafts"}.get(status, status or "unanswered")
    responses = [row[field_name(name)] for name in ranks]
    return by_scores(prompt_of(row), responses, [-float(rank) for rank in ranks.values()]) if ranks else "unanswered"


def argilla_1_question(row: Row) -> str | None:
    """The column of a ranking question: one with answers that rank, else one that nobody has answered."""
    answered = [name for name in row if is_messages(row[name]) and "status" in row[name][0]]
    ranked = [name for name in answered if any("'rank'" in str(answer.get("value")) for answer in row[name])]
    blank = [name for name in row if f"{name}suggestion" in row and not row[name]]
    blank += [name for name in answered if not any(answer.get("value") for answer in row[name])]
    return next(iter(ranked + blank), None)


def argilla_1(row: Row) -> Reading:
    answers = row[str(argilla_1_question(dict(row)))] or []
    if not answers:
        yield "unanswered"
    for answer in answers:
        value = answer.get("value") or []
        if isinstance(value, dict):  # as `datasets` stores it
            ranks = dict(zip(value["value"], value["rank"], strict=True))
        else:
            ranks = {entry["value"]: entry["rank"] for entry in value}
        yield ranking_answer(row, answer.get("status"), ranks)


def argilla_2(row: Row) -> Reading:
    questions = [name for name in row if name.endswith(".responses")]
    rankings = [name for name in questions if any(isinstance(answer, list) for answer in row[name] or [])]
    if not rankings:
        if any(answer is not None for name in questions for answer in row[name] or []):
            raise UserError("only Argilla's ranking questions are read")
        yield "unanswered"
        return
    for order, status in zip(row[rankings[0]], row[f"{rankings[0]}.status"], strict=True):
        yield ranking_answer(row, status, {name: rank for rank, name in enumerate(order or [])})


def nectar(row: Row) -> Reading:
    answers = row["answers"]
    yield by_scores(prompt_of(row), [x["answer"] for x in answers], [-to_number("rank", x["rank"]) for x in answers])


def shp(row: Row) -> Reading:
    a_wins = to_number("labels", row["labels"])
    yield by_scores(row["history"], [row["humanrefa"], row["humanrefb"]], [a_wins, 1 - a_wins])


def webgpt(row: Row) -> Reading:
    scores = [to_number(name, row[name]) for name in ("score0", "score1")]
    yield by_scores(prompt_of(row), [row["answer0"], row["answer1"]], scores)


def rating(row: Row) -> Reading:
    score = next(row[name] for name in ("score", "helpfulness", "rating", "label") if name in row)
    name = next((name for name in ("sample", "response", "completion", "text") if name in row), None)
    if score is None or not str(score).strip():
        yield "unanswered"
    elif name is None:  # KTO's: the last turn is rated
        *earlier, last = prompt_of(row)
        is_answer = last["role"] == "assistant"
        yield (
            Found(earlier, sample=last["content"], score=to_number("score", score))
            if is_answer
            else "without a response"
        )
    else:
        *earlier, last = as_messages(row[name]) if is_messages(row[name]) else [{"content": row[name]}]
        yield Found(earlier or prompt_of(row), sample=last["content"], score=to_number("score", score))


def is_rating(row: Row) -> bool:
    is_thumb = str(row.get("label")).strip().lower() in ("true", "false")
    has_text = row.keys() & {"sample", "response", "completion", "text"}
    has_dialogue = any(is_messages(row.get(name)) for name in ("messages", "conversations", "conversation"))
    return bool((has_text or has_dialogue) and (is_thumb or row.keys() & {"score", "helpfulness", "rating"}))


def summarize_from_feedback(row: Row) -> Reading:
    """A summary is scored up to its line break."""
    prompt = prompt_of(row if row.keys() & set(PROMPT_FIELDS) else row["info"])
    yield from winner_among(prompt, [summary["text"] + "\n" for summary in row["summaries"]], int(row["choice"]))


def winner_among(prompt: Any, responses: list[Any], best: int) -> Reading:
    if len(responses) == 2:
        yield from pair({} if prompt is None else {"prompt": prompt}, responses[best], responses[1 - best])
    else:
        texts = [as_messages(x)[-1]["content"] if is_messages(x) else x for x in responses]
        yield (
            Found(prompt, samples=texts, best=best) if all(x not in (None, "") for x in texts) else "without a response"
        )


def named_winner(row: Row) -> Reading:
    """A row that --responses, --winner and --winner-values have rewritten."""
    if row["namedbest"] is None:
        yield "whose winner is none of --winner-values"
    else:
        yield from winner_among(prompt_of(row), row["namedresponses"], row["namedbest"])


def prompt_only(row: Row) -> Reading:
    prompt = prompt_of(row)
    while is_messages(prompt) and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    yield Found(prompt)


def has(*names: str) -> Callable[[Row], bool]:
    """Each name may be several, with | between them."""
    return lambda row: all(row.keys() & set(name.split("|")) for name in names)


# The first that fits a row reads it.
LAYOUTS: dict[str, tuple[Callable[[Row], Any], Callable[[Row], Reading]]] = {
    "responses and a winner": (has("namedresponses", "namedbest"), named_winner),
    "chosen and rejected": (lambda row: any(row.keys() >= set(names) for names in PAIRS), chosen_and_rejected),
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
