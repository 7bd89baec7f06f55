"""What a script calls for the sources that it cannot read alone, or not as well."""

import os
import re
import shlex
from collections.abc import Iterable

from rlhf_tools.data import sources
from rlhf_tools.data.downloads import download
from rlhf_tools.data.own_fields import in_own_fields
from rlhf_tools.data.tables import Rows
from rlhf_tools.data.text import BOOK_LENGTH, passages
from rlhf_tools.data.values import are_no_responses
from rlhf_tools.errors import OtherLayout, UserError, at, printable
from rlhf_tools.files import Row

__all__ = ["download", "read_rows"]

RESPONSE_FIELD = re.compile(r"chosen|rejected|sample\d*")


def fields_line(prompt: Iterable[str], responses: Iterable[str], label: Iterable[str]) -> str:
    line = f"Fields: prompt from {', '.join(prompt) or 'none'}"
    if responses:
        line += f"; responses from {', '.join(responses)}; label from {', '.join(label) or 'their order'}"
    return printable(line + ".")


def responses_of(row: Row) -> Row:
    return {name: value for name, value in row.items() if RESPONSE_FIELD.fullmatch(name)}


def without_prompt(prompt: object, responses: Row) -> Row:
    """The responses without their prompt. Nothing, unless each starts with it and no word is split."""
    if not isinstance(prompt, str) or not prompt.strip():
        return {}
    if not all(isinstance(text, str) and text.startswith(prompt) for text in responses.values()):
        return {}
    rests = {name: text.removeprefix(prompt) for name, text in responses.items()}
    splits_a_word = any(re.fullmatch("[a-zA-Z]{2}", prompt[-1] + rest[:1]) for rest in rests.values())
    return {} if splits_a_word else rests


def without_repeated_prompts(rows: list[Row]) -> list[Row]:
    """Only if all the first rows have them: an answer may well open with the words of a short prompt."""
    if not all(without_prompt(row["query"], responses_of(row)) and "labeler" not in row for row in rows[:100]):
        return rows
    print("The responses repeat their prompt, which is taken off them.")
    return [row | without_prompt(row["query"], responses_of(row)) for row in rows]


def translated(given: Rows, labelled: bool, chat: bool) -> list[Row]:
    """A line says which fields are used, and again whenever that changes."""
    rows = []
    lines = set()
    for where, row in given:
        with at(where):
            result = in_own_fields(row, labelled, chat)
        line = fields_line(result.prompt, result.responses, result.label)
        if line not in lines:
            lines.add(line)
            print(line)
        is_book = [name.lower() for name in result.prompt] == ["text"] and len(result.row["query"]) > BOOK_LENGTH
        if is_book and not labelled:
            result.row["text"] = "\n".join(passages(result.row.pop("query")))
        rows.append(result.row)
    return rows


def read_rows(source: str, labelled: bool, task: str, chat: bool, encoding: str | None) -> list[Row]:
    """Plain rows in the scripts' own fields: labels, or else queries."""
    if labelled and os.path.isdir(os.path.join(source, task)):  # OpenAI's labels have a folder for each task
        source = os.path.join(source, task)
    try:
        rows = translated(sources.read(source, not labelled, encoding), labelled, chat)
        if not rows:
            raise UserError("it has no rows.")
        if not labelled:
            return rows
        if are_no_responses([value for row in rows for value in responses_of(row).values()]):
            raise OtherLayout("its responses are only truth values or indices, which seem to say which response won.")
        return without_repeated_prompts(rows)
    except OtherLayout as error:
        command = shlex.join(["rlhf-convert", source, "converted.jsonl", *["--prompts-only"] * (not labelled)])
        raise UserError(f"{error}\nFor other layouts, run `{command}`, and pass converted.jsonl.") from error
