"""Turns rows as people write them into a script's own fields, and says which fields were not used."""

import ast
import functools
import inspect
import itertools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from rlhf_tools.errors import OtherLayout, UserError, blame
from rlhf_tools.extras.files import check_size
from rlhf_tools.extras.reading import Entry, next_chunk
from rlhf_tools.extras.tables import KNOWN_FIELD, QUERY_FIELDS, Row, Rows, field_name
from rlhf_tools.output import say

Roles = tuple[list[str], list[str], list[str]]  # the fields of the prompt, the responses and the label
OWN_NOTES = ("sampled_tokens", "query_hash", "labeler")  # of a run's labels.jsonl
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
LIKE_A_PROMPT = "input|question|instruction|context|system|title|body|history|messages|source|document|topic"
LIKE_A_NOTE = r".*(id|name|date|time|at|url|file)|.*(rater|annotator|labeler|author|user|worker|model|split).*"


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def messages_in_cell(value: Any) -> Any:
    """A list of messages that a table holds as JSON or as Python prints it. Anything else stays as it is."""
    if isinstance(value, str) and MESSAGES.match(value):
        for parse in json.loads, ast.literal_eval, lambda text: ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text)):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError):  # the last is NumPy's way
                return parse(value.strip())
    return value


def to_number(name: str, value: Any) -> float:
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    text = {"true": "1", "false": "0"}.get(text.lower(), text) if name != "best" else text
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"the comma in {name} {text!r} may mark decimals or thousands. Use a decimal point")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise UserError(f"{name} must be a number, not {text[:40]!r}") from None
    if not math.isfinite(number):
        raise UserError(f"{name} is {number}")
    return number


def pointed_columns(row: Row) -> tuple[str, str] | None:
    """The columns that chosen and rejected name, where they hold "A" and "B" beside "response A" and "response B"."""
    others = {field_name(name): name for name in row if name not in ("chosen", "rejected", *QUERY_FIELDS)}
    if len(others) < 2 or not all(isinstance(row[name], str | int) for name in ("chosen", "rejected")):
        return None
    chosen, rejected = (field_name(str(row[name])[:40]) for name in ("chosen", "rejected"))
    pairs = [(name, name.removesuffix(chosen) + rejected) for name in others if chosen and name.endswith(chosen)]
    pairs = [(others[one], others[other]) for one, other in pairs if rejected and other in others and other != one]
    return max(pairs, key=lambda pair: sum(len(str(row[name])) for name in pair), default=None)  # not model_a


def holds_text(name: str, value: Any) -> bool:
    """Whether a field could be part of a prompt: words, and not a number, a name or a date."""
    if isinstance(value, dict | list):
        inner = value.items() if isinstance(value, dict) else ((name, entry) for entry in value)
        return any(holds_text(str(key), entry) for key, entry in inner)
    if not isinstance(value, str) or not re.search(r"[^\W\d]", value):
        return False
    has_words = re.search(r"[^\W\d]\W? +\S|[\u2e80-\u9fff\uac00-\ud7af]{3}", value)
    plain = field_name(name)
    return bool(re.search(LIKE_A_PROMPT, plain) or has_words) and not re.fullmatch(LIKE_A_NOTE, plain)


def response_fields(row: Row) -> tuple[list[str], list[str]]:
    """Those of the responses, and that of the label."""
    if "chosen" in row and "rejected" in row:
        if columns := pointed_columns(row):
            raise OtherLayout(f"chosen and rejected seem to point at the columns {columns}")
        return ["chosen", "rejected"], []
    samples = list(itertools.takewhile(row.__contains__, (f"sample{i}" for i in itertools.count())))
    if "best" in row and len(samples) > 1:
        return samples, ["best"]
    if "difference" in row and len(samples) == 2:
        return samples, ["difference"]
    if "score" in row and ("sample" in row or row.keys() & set(QUERY_FIELDS) == {"text"}):
        return ["sample" if "sample" in row else "text"], ["score"]
    raise OtherLayout(
        f"the fields {list(row)[:10]} are no known layout. Beside the query, give chosen and rejected; sample0, "
        "sample1, ... and best (from 0); sample and score; or sample0, sample1 and difference"
    )


def flattened(row: Row) -> tuple[Row, dict[str, str]]:
    """With our names in our spelling, and summarize-from-feedback's nesting undone. Also each new field's old name."""
    spelt = our_spellings(tuple(row))
    row = {spelt.get(name, name): value for name, value in row.items()}
    if not isinstance(row.get("info"), dict) or row.keys() & set(QUERY_FIELDS):
        return row, {plain: name for name, plain in spelt.items()}
    info, summaries = row.pop("info"), row.pop("summaries", [])
    samples = {f"sample{i}": summary["text"] + "\n" for i, summary in enumerate(summaries)}  # it is scored up to there
    row |= info | samples | ({"best": row.pop("choice")} if samples else {})
    return row, {name: f"info.{name}" for name in info} | dict.fromkeys(samples, "summaries") | {"best": "choice"}


@functools.lru_cache(64)
def our_spellings(names: tuple[str, ...]) -> dict[str, str]:
    """Of those names that are ours and spelt differently."""
    others = {field_name(name): name for name in (*OWN_NOTES, "system", "messages", "tools")}
    ours = {x: field_name(x) if KNOWN_FIELD.fullmatch(field_name(x)) else others.get(field_name(x), x) for x in names}
    return {name: spelling for name, spelling in ours.items() if spelling != name}


def with_dialogue(row: Row, prompt: list[str], responses: list[str], version: int) -> list[str]:
    """For --chat, in place. Returns the fields that the prompt is made of."""
    if is_messages(row.get("messages")) and row["messages"][-1].get("role") != "assistant":
        row["query"], prompt = row.pop("messages"), ["messages", *prompt]
    elif prompt:
        row["query"] = row.pop(prompt[0])
    messages = [x for name in ("query", *responses) if is_messages(row.get(name)) for x in row[name]]
    has_tools = row.get("tools") or any(x.get("tool_calls") or x.get("role") == "tool" for x in messages)
    if has_tools and version > 2:
        raise UserError("it has tools or tool calls, which are not read. Remove such rows, or write them out as text")
    for name in responses:
        if is_messages(row[name]) and len(row[name]) == 1:
            row[name] = row[name][0].get("content")
    if row.get("system") and row.get("query") and version > 2:
        turns = row["query"] if is_messages(row["query"]) else [{"role": "user", "content": str(row["query"])}]
        if turns[0].get("role") != "system":
            row["query"], prompt = [{"role": "system", "content": str(row.pop("system"))}, *turns], ["system", *prompt]
    return prompt


def in_own_fields(given: Row, labelled: bool, chat: bool, version: int = 3) -> tuple[Row, Roles, list[str]]:
    """The row, the given names of its fields by role, and the names of those that are left."""
    row, old_names = flattened(given)
    if version > 2:
        row = {name: messages_in_cell(value) for name, value in row.items()}
    responses, label = response_fields(row) if labelled else ([], [])
    candidates = [name for name in QUERY_FIELDS if name in row and name not in responses]
    prompt = [name for name in candidates if (row[name] is not None if labelled else row[name])][:1] or candidates[:1]
    if chat:
        prompt = with_dialogue(row, prompt, responses, version)
    if any(is_messages(row.get(name)) for name in (responses if chat else prompt + responses)):
        raise OtherLayout("it has chat messages, which only a prompt may have, and only with --chat")
    used = {*prompt, *responses, *label, *OWN_NOTES, *(["query"] if chat else [])}
    left = [name for name in row if name not in used]
    if not prompt and label != ["score"]:
        raise OtherLayout(f"it has none of the fields {', '.join(QUERY_FIELDS)}, only {list(given)[:10]}")
    if label == ["score"] and version > 2 and not any(str(row.get(name) or "").strip() for name in ("query", *prompt)):
        suspects = [name for name in left if not prompt or re.search(LIKE_A_PROMPT, field_name(name))]
        if texts := [name for name in suspects if holds_text(name, row[name])]:
            raise OtherLayout(f"its prompt would be empty, though {', '.join(texts)} holds text")
    for name in label:
        if row[name] is not None and str(row[name]).strip():
            row[name] = to_number(name, row[name])

    def as_given(names: list[str]) -> list[str]:
        return list(dict.fromkeys(old_names.get(name, name) for name in names)) if old_names else names

    return row, (as_given(prompt), as_given(responses), as_given(label)), as_given(left)


def fields_line(roles: Roles, left: Iterable[str]) -> str:
    def listed(names: Iterable[str], otherwise: str) -> str:
        return ", ".join(repr(name)[1:-1] for name in names) or otherwise

    prompt, responses, label = roles
    labels = f"; responses from {listed(responses, '')}; label from {listed(label, 'their order')}" if responses else ""
    return f"Fields: prompt from {listed(prompt, 'none')}{labels}. Not used: {listed(left, 'none')}."


def wanted_columns(functions: Iterable[Callable[..., Any]]) -> dict[str, bool]:
    """What the functions take after their first two parameters, and whether it is required."""
    further = [p for function in functions for p in list(inspect.signature(function).parameters.values())[2:]]
    names = [p.name for p in further if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "run_info"]
    return {name: any(p.name == name and p.default is p.empty for p in further) for name in names}


def pick_columns(row: Row, wanted: dict[str, bool]) -> Row:
    plain = {field_name(name): value for name, value in row.items()} if wanted else {}
    for name, required in wanted.items():
        if required and field_name(name) not in plain:
            raise UserError(f"a function takes {name}, but the only columns are {', '.join(row)}")
    return {name: plain[field_name(name)] for name in wanted if field_name(name) in plain}


def repeated_prompt(row: Row) -> Row:
    """The responses without their prompt, if each starts with it."""
    names = [name for name in row if re.fullmatch(r"chosen|rejected|sample\d*", name)]
    prompt = next((row[name] for name in QUERY_FIELDS if row.get(name) is not None), None)
    if not isinstance(prompt, str) or not prompt.strip() or "sampled_tokens" in row:
        return {}
    rests = {name: row[name].removeprefix(prompt) for name in names if str(row[name]).startswith(prompt)}
    splits_a_word = any(re.fullmatch("[a-zA-Z]{2}", prompt[-1] + rest[:1]) for rest in rests.values())
    return rests if len(rests) == len(names) and not splits_a_word else {}


def without_repeated_prompts(entries: Iterator[Entry]) -> Iterator[Entry]:
    """Only if all the first rows have them: an answer may well open with the words of a short prompt."""
    first = next_chunk(entries, 100)
    if not (first and all(repeated_prompt(row) for *_, row in first)):
        return itertools.chain(first, entries)
    say("The responses repeat their prompt, which is taken off them.")
    return ((where, given, row | repeated_prompt(row)) for where, given, row in itertools.chain(first, entries))


def warn_of_winners(winners: Counter[float], count: int) -> None:
    if winners.total() >= 10 and len(winners) == 1:
        say(f"Warning: sample{next(iter(winners)):g} wins every label. Is that intended?")
    if winners and 0 not in winners and (1 - 1 / count) ** winners.total() < 0.001:
        say("Warning: best is never 0, so it seems to count from 1. It must count from 0.")


def each_in_own_fields(
    rows: Rows, labelled: bool, chat: bool, version: int, wanted: dict[str, bool]
) -> Iterator[Entry]:
    named: set[str] = set()
    winners, count = Counter[float](), 1
    for where, given in rows:
        check_size(where, {name: value for name, value in given.items() if isinstance(value, str)})  # before all else
        with blame(where):
            row, roles, left = in_own_fields(given, labelled, chat, version)
            columns = pick_columns(given | row, wanted)
        if not named.issuperset(itertools.chain(*roles, left)) and "sampled_tokens" not in row:
            named.update(*roles, left)
            taken = set(map(field_name, columns))
            say(fields_line(roles, (name for name in left if field_name(name.removeprefix("info.")) not in taken)))
        if isinstance(row.get("best"), float) and "labeler" not in row:  # a person wrote the index
            winners[row["best"]] += 1
            count = sum(name.startswith("sample") for name in row)
        yield where, given, row | columns
    warn_of_winners(winners, count)


def translated(rows: Rows, labelled: bool, chat: bool, version: int, functions: dict[str, Any]) -> Iterator[Entry]:
    entries = each_in_own_fields(rows, labelled, chat, version, {} if labelled else wanted_columns(functions.values()))
    return without_repeated_prompts(entries) if labelled and version > 2 else entries
