"""Rewrite the labels or prompts of another tool or data set in a layout that --labels and --queries read.

rlhf-convert Anthropic/hh-rlhf labels.jsonl
rlhf-convert sheet.xlsx labels.jsonl --prompt Question --chosen Better --rejected Worse
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

if not __package__:
    import checkout  # noqa: F401

from rlhf_tools.checkout import run_tool
from rlhf_tools.label_layouts import LAYOUTS, PROMPT_FIELDS, SPEAKER, Found, Reading, prompt_of, prompt_only

from train_reward_sentiment import (
    KNOWN_FIELD,
    Row,
    UserError,
    as_a_sheet,
    atomic,
    blame,
    csv_rows,
    field_name,
    read_rows,
)

# Columns with such names may hold judgements, so a file that has one is not taken for mere prompts.
LIKE_A_LABEL = "chosen|reject|prefer|winner|best|better|worse|rank|rating|score|label|vote|choice|annotat|difference"
LIKE_A_LABEL += r"|(response|answer|completion|output|sample)(s|[ab\d])$"


def as_text(messages: Any) -> str:
    """A lone message is its content. A dialogue names its speakers and ends where the assistant answers."""
    if isinstance(messages, str):
        return messages
    if len(messages) == 1:
        return messages[0]["content"]
    turns = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
    return "\n\n".join([*turns, "Assistant:"]) if turns else ""


def messages_of(prompt: Any) -> list[Row] | None:
    """For --chat: the prompt's own, or those of a transcript that names its speakers."""
    if isinstance(prompt, list):
        return prompt
    if not re.match(SPEAKER, prompt) or not prompt.rstrip().endswith("\n\nAssistant:"):
        return None
    parts = re.split(SPEAKER, prompt)[1:-2]
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": "user" if speaker == "Human" else "assistant", "content": text.strip()} for speaker, text in turns]


def written(found: Found) -> Row:
    """A response follows its prompt directly, so it gets a space where neither has one."""
    row: Row = {} if found.prompt is None else {"prompt": as_text(found.prompt)}
    for name in "chosen", "rejected", "sample":
        if (text := getattr(found, name)) is not None:
            uses_spaces = re.match(r"[!-\u2e7f]", str(text))  # unlike Chinese and Japanese
            touching = row.get("prompt", "")[-1:].strip() and uses_spaces
            row[name] = f" {text}" if touching else str(text)
    if found.score is not None:
        row["score"] = found.score
    if found.prompt and (messages := messages_of(found.prompt)):
        row["messages"] = messages
    return row


def read_row(row: Row, prompts_only: bool = False) -> tuple[str, Reading]:
    """The name of the row's layout, and what it holds."""
    for name, (fits, reader) in () if prompts_only else LAYOUTS.items():
        if fits(row):
            return name, reader(row)
    remedy = "Name them with --prompt, and --chosen and --rejected or --sample and --score"
    if prompt_of(row) is None:
        raise UserError(f"its columns {list(row)[:20]} are no known layout. {remedy}")
    if not prompts_only and (suspects := [name for name in row if re.search(LIKE_A_LABEL, name)]):
        raise UserError(f"{suspects} may hold labels, in no known layout. {remedy}; or pass --prompts-only")
    return "prompts", prompt_only(row)


def convert_row(row: Row) -> Row:
    """The first label in `row`."""
    found = next(read_row(row)[1])
    if isinstance(found, str):
        raise UserError(f"it is among the rows that are skipped: {found}")
    return written(found)


def with_columns(row: Row, columns: dict[str, str]) -> Row:
    """The columns that the user named, under our names. An empty name for the prompt says that there is none."""
    if missing := [name for name in columns.values() if name and field_name(name) not in row]:
        raise UserError(f"it has no column {missing[0]!r}, only {list(row)[:20]}")
    named = {ours: row[field_name(theirs)] for ours, theirs in columns.items() if theirs}
    if columns.keys() == {"prompt"}:
        rest = {name: value for name, value in row.items() if name not in PROMPT_FIELDS}
        return named | rest if named else {name: row[name] for name in ("chosen", "rejected") if name in row}
    context = (*PROMPT_FIELDS, "system") if "prompt" not in columns else ()
    used = set(map(field_name, columns.values()))
    return {name: row[name] for name in context if name in row and name not in used} | named


def source_rows(source: str, columns: dict[str, str], encoding: str | None) -> Iterable[tuple[str, Row]]:
    named = [field_name(name) for name in columns.values() if name]
    others = [
        *PROMPT_FIELDS,
        "response.?",
        "winner.*",
        "helpfulness",
        "rating",
        "humanref.",
        ".*chosen.*",
        ".*rejected.*",
    ]
    known = re.compile("|".join([KNOWN_FIELD.pattern, *others, *map(re.escape, named)]))
    prompt_columns = [field_name(columns["prompt"])] if columns.get("prompt") else PROMPT_FIELDS

    def table(text: str) -> list[tuple[str, Row]]:
        try:
            rows = list(csv_rows(text, known))
        except UserError as error:
            if not str(error).startswith("no header"):
                raise
            fault = f"no header names a known column, and each once. It starts {text[:80]!r}"
            raise UserError(f"{fault}. Name them with --prompt, --chosen, --rejected, --sample or --score") from error
        return as_a_sheet(rows, prompt_columns)

    return (
        table(sheet_as_csv(Path(source)))
        if source.lower().endswith(".xlsx")
        else read_rows(source, False, encoding, table)
    )


def sheet_as_csv(path: Path) -> str:
    """The first sheet, with the values that its formulas last had."""
    import openpyxl

    workbook = openpyxl.load_workbook(path.expanduser(), data_only=True)
    if len(workbook.worksheets) > 1:
        print(f"Reading only the first of the sheets {workbook.sheetnames}.")
    text = io.StringIO()
    for cells in workbook.worksheets[0].iter_rows(values_only=True):
        csv.writer(text, quoting=csv.QUOTE_ALL).writerow(
            str(x).removesuffix(" 00:00:00") if x is not None else "" for x in cells
        )
    return text.getvalue()


def convert(
    source: str,
    output: Path,
    /,
    prompt: str | None = None,
    chosen: str | None = None,
    rejected: str | None = None,
    sample: str | None = None,
    score: str | None = None,
    prompts_only: bool = False,
    encoding: str | None = None,
) -> None:
    """Read SOURCE, a file, folder, glob, URL or Hub data set, and write OUTPUT as JSON Lines.

    Args:
        prompt: The column of the prompt, where the layout is not recognised.
        chosen: The column of the better response.
        rejected: The column of the worse response.
        sample: The column of a rated response.
        score: The column of its rating.
        prompts_only: Write prompts for --queries, with the other columns beside them, though the file may hold labels.
        encoding: Of a text file, such as shift_jis. None tells it from the bytes.
    """
    if output.exists():
        raise UserError(f"{output} already exists.")
    if (chosen is None) != (rejected is None) or (chosen is not None and (sample or score)):
        raise UserError("give --chosen with --rejected, or --sample with --score.")
    given = dict(prompt=prompt, chosen=chosen, rejected=rejected, sample=sample, score=score)
    columns = {ours: theirs for ours, theirs in given.items() if theirs is not None}
    if score and not sample:
        columns["sample"] = "response"
    converted: list[Row] = []
    layouts, skipped = Counter[str](), Counter[str]()
    with blame(source):
        for where, row in source_rows(source, columns, encoding):
            with blame(where), blame("it lacks a field of its layout", KeyError):
                row = with_columns(row, columns) if columns else row
                layout, reading = read_row(row, prompts_only)
                layouts[layout] += 1
                for found in reading:
                    if isinstance(found, str):
                        skipped[found] += 1
                    elif not found.prompt and found.score is None:
                        skipped["without a prompt"] += 1
                    elif layout == "prompts":  # reward functions may take the other columns
                        converted.append({k: v for k, v in row.items() if k not in PROMPT_FIELDS} | written(found))
                    else:
                        converted.append(written(found))
        if len(layouts) > 1 and layouts.keys() & {"prompts", "ratings"}:
            raise UserError(f"its rows hold different things: {dict(layouts)}. Convert them separately")
        if not converted:
            raise UserError(f"none of its {layouts.total()} rows is usable: {dict(skipped)}")
    with atomic(output) as partial:
        partial.write_text("".join(json.dumps(row, default=str) + "\n" for row in converted))
    reasons = "".join(f"; {count} {reason}" for reason, count in skipped.items())
    print(f"Layout: {', '.join(layouts)}.\nFirst row: {repr(converted[0])[:600]}")
    total = len(converted) + skipped.total()
    print(
        f"{layouts.total()} rows hold {total} entries: {len(converted)} converted, {skipped.total()} skipped{reasons}."
    )
    print(f"Wrote {len(converted)} rows to {output}, for {'--queries' if 'prompts' in layouts else '--labels'}.")


def main() -> None:
    run_tool(convert)


if __name__ == "__main__":
    main()
