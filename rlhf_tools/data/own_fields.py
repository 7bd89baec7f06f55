"""Turns one row, as people write it, into the scripts' own fields."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from rlhf_tools.data.tables import KNOWN_FIELD, QUERY_FIELDS, field_name
from rlhf_tools.data.values import LIKE_A_PROMPT, cleaned_row, holds_text, is_messages, is_missing, to_number
from rlhf_tools.errors import OtherLayout, UserError
from rlhf_tools.files import Row

TOOLS = "it has tools or tool calls, which are not read. Remove such rows, or write them out as text."


@dataclass
class Translated:
    row: Row  # its prompt is `query`
    prompt: list[str]  # this and the next two name the fields as the file does
    responses: list[str]
    label: list[str]


def our_spelling(name: str) -> str:
    plain = field_name(name)
    return plain if KNOWN_FIELD.fullmatch(plain) or plain in ("split", "system", "messages", "tools") else name


def flattened(given: Row) -> tuple[Row, dict[str, str]]:
    """With our names in our spelling, and summarize-from-feedback's nesting undone. Also each field's old name."""
    row = {our_spelling(name): value for name, value in cleaned_row(given).items()}
    old_names = {our_spelling(name): name for name in given}
    if len(row) < len(given):
        raise UserError(f"two of its fields have one name in different spellings: {list(given)[:10]}.")
    if isinstance(row.get("info"), dict) and not row.keys() & set(QUERY_FIELDS):
        for name, value in row.pop("info").items():
            row[name] = value
            old_names[name] = f"info.{name}"
        for index, summary in enumerate(row.pop("summaries", [])):
            row[f"sample{index}"] = summary["text"] + "\n"  # it is scored up to there
            old_names[f"sample{index}"] = "summaries"
        if "choice" in row:
            row["best"] = row.pop("choice")
            old_names["best"] = "choice"
    return row, old_names


def pointed_columns(row: Row) -> tuple[str, str] | None:
    """The columns that chosen and rejected name, where they hold "A" and "B" beside "response A" and "response B"."""
    others = {field_name(name): name for name in row if name not in ("chosen", "rejected", *QUERY_FIELDS)}
    chosen, rejected = (field_name(str(row[name])[:40]) for name in ("chosen", "rejected"))
    pairs = []
    for name in others:
        twin = name.removesuffix(chosen) + rejected
        if chosen and rejected and name.endswith(chosen) and twin in others.keys() - {name}:
            pairs.append((others[name], others[twin]))
    return max(pairs, key=lambda pair: len(str(row[pair[0]]) + str(row[pair[1]])), default=None)  # not model_a


def response_fields(row: Row) -> tuple[list[str], list[str]]:
    """Those of the responses, and that of the label."""
    if "chosen" in row and "rejected" in row:
        if pointed_columns(row):
            raise OtherLayout(f"chosen and rejected seem to point at the columns {pointed_columns(row)}.")
        return ["chosen", "rejected"], []
    samples = list(itertools.takewhile(row.__contains__, map("sample{}".format, itertools.count())))
    if "best" in row and len(samples) > 1:
        return samples, ["best"]
    if "difference" in row and len(samples) == 2:
        return samples, ["difference"]
    if "score" in row and "sample" in row:
        return ["sample"], ["score"]
    if "score" in row and row.keys() & set(QUERY_FIELDS) == {"text"}:
        return ["text"], ["score"]
    raise OtherLayout(
        f"the fields {list(row)[:10]} are no known layout. Beside the query, give chosen and rejected; sample0, "
        "sample1, ... and best (from 0); sample and score; or sample0, sample1 and difference."
    )


def as_text(value: Any, chat: bool) -> Any:
    """Text, GPT-2's token ids, or with --chat messages. What is missing is empty."""
    if value is None or value == []:
        return ""
    if isinstance(value, bool):
        raise OtherLayout(f"{value} is no text.")
    if isinstance(value, str | int | float):
        return str(value)
    if is_messages(value):
        if not chat:
            raise OtherLayout("it has chat messages, which need --chat.")
        if any(message.get("tool_calls") or message.get("role") == "tool" for message in value):
            raise UserError(TOOLS)
        if not all(isinstance(message.get(name), str) for message in value for name in ("role", "content")):
            raise OtherLayout("each message needs a role, and a text as its content.")
    elif not isinstance(value, list) or set(map(type, value)) != {int} or min(value) < 0:
        raise OtherLayout(f"{str(value)[:60]!r} is neither text nor a list of GPT-2 token ids.")
    return value


def chat_prompt(row: Row, fields: list[str]) -> tuple[Any, list[str]]:
    """The prompt with any dialogue and system message, which leave the row. Also the fields that it is made of."""
    if row.get("tools"):
        raise UserError(TOOLS)
    if is_messages(row.get("messages")) and row["messages"][-1].get("role") != "assistant":
        fields = ["messages"]
    prompt = as_text(row.pop(fields[0]), chat=True) if fields else ""
    messages: Any = prompt if is_messages(prompt) else [{"role": "user", "content": prompt}]
    if messages[-1]["role"] == "assistant":
        raise OtherLayout("the prompt's last message is the assistant's.")
    if prompt and row.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": str(row.pop("system"))}, *messages], ["system", *fields]
    return prompt, fields


def as_response(value: Any, chat: bool) -> Any:
    value = as_text(value, chat)
    if is_messages(value) and len(value) > 1:
        raise OtherLayout("a response has several messages.")
    return value[0] if is_messages(value) else value


def check_no_prompt_is_lost(row: Row, has_prompt_field: bool) -> None:
    """A rating needs no prompt, so one under another name would be dropped in silence."""
    suspects = [name for name in row if not has_prompt_field or re.search(LIKE_A_PROMPT, field_name(name))]
    texts = [name for name in suspects if holds_text(name, row[name])]
    if texts:
        raise OtherLayout(f"its prompt would be empty, though {', '.join(texts)} holds text.")


def in_own_fields(given: Row, labelled: bool, chat: bool) -> Translated:
    row, old_names = flattened(given)
    responses, label = response_fields(row) if labelled else ([], [])
    own = {name.replace("text", "sample"): as_response(row.pop(name), chat) for name in responses}
    for name in label:
        value = row.pop(name)
        own[name] = None if is_missing(value) else to_number(name, value)
    candidates = [name for name in QUERY_FIELDS if name in row]
    fields = sorted(candidates, key=lambda name: row[name] is None)[:1]
    if chat:
        prompt, fields = chat_prompt(row, fields)
    else:
        prompt = as_text(row.pop(fields[0]), chat) if fields else ""
    if not fields and label != ["score"]:
        raise OtherLayout(f"it has none of the fields {', '.join(QUERY_FIELDS)}, only {list(given)[:10]}.")
    if label == ["score"] and not str(prompt).strip():
        prompt = ""
        check_no_prompt_is_lost(row, bool(fields))
    roles = [list(dict.fromkeys(map(old_names.__getitem__, names))) for names in (fields, responses, label)]
    return Translated(row | own | {"query": prompt}, *roles)
