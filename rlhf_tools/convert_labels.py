"""Rewrite the labels or prompts of another tool or data set in a layout that --labels and --queries read.

rlhf-convert Anthropic/hh-rlhf labels.jsonl
rlhf-convert sheet.xlsx labels.jsonl --prompt Question --chosen Better --rejected Worse
"""

import csv
import io
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhf_tools.command_line import run_tool
from rlhf_tools.errors import UserError, blame
from rlhf_tools.extras import files
from rlhf_tools.extras.layouts import fields_line, holds_text, messages_in_cell, repeated_prompt
from rlhf_tools.extras.tables import KNOWN_FIELD, NoHeader, Row, as_a_sheet, csv_rows, field_name
from rlhf_tools.field_use import Watched, field_roles, filled, leaves, look_up, steps_of, template_fields
from rlhf_tools.label_layouts import LAYOUTS, PROMPT_FIELDS, SPEAKER, Found, Reading, prompt_of, prompt_only
from rlhf_tools.output import atomic

# Columns with such names may hold judgements, so a file that has one is not taken for mere prompts.
LIKE_A_LABEL = "chosen|reject|prefer|winner|best|better|worse|rank|rating|score|label|vote|choice|annotat|difference"
LIKE_A_LABEL += r"|(response|answer|completion|output|sample)(s|[ab\d])$"
LIKE_A_WINNER = "winner|label|prefer|choice|better|best|vote|selected"
NAME_THEM = (
    "Name the prompt with --prompt or --template, and the rest with --chosen and --rejected; with --responses, "
    "--winner and --winner-values; or with --sample and --score"
)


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


def responses_of(found: Found) -> Row:
    several = {f"sample{index}": text for index, text in enumerate(found.samples or [])}
    return several or {name: x for name in ("chosen", "rejected", "sample") if (x := getattr(found, name)) is not None}


def written(found: Found) -> Row:
    """A response follows its prompt directly, so it gets a space where neither has one."""
    row: Row = {} if found.prompt is None else {"prompt": as_text(found.prompt)}
    for name, text in responses_of(found).items():
        uses_spaces = re.match(r"[!-\u2e7f]", str(text))  # unlike Chinese and Japanese
        touching = row.get("prompt", "")[-1:].strip() and uses_spaces
        row[name] = f" {text}" if touching else str(text)
    row |= {name: value for name in ("score", "best") if (value := getattr(found, name)) is not None}
    if found.prompt and (messages := messages_of(found.prompt)):
        row["messages"] = messages
    return row


def read_row(row: Row, prompts_only: bool = False) -> tuple[str, Reading]:
    """The name of the row's layout, and what it holds."""
    for name, (fits, reader) in () if prompts_only else LAYOUTS.items():
        if fits(dict(row)):
            return name, reader(row)
    if prompt_of(row) is None:
        raise UserError(f"its columns {list(row)[:20]} are no known layout. {NAME_THEM}")
    if not prompts_only and (suspects := [name for name in row if re.search(LIKE_A_LABEL, name)]):
        raise UserError(f"{suspects} may hold labels, in no known layout. {NAME_THEM}; or pass --prompts-only")
    return "prompts", prompt_only(row)


def convert_row(row: Row) -> Row:
    """The first label in `row`."""
    found = next(read_row(row)[1])
    if isinstance(found, str):
        raise UserError(f"it is among the rows that are skipped: {found}")
    return written(found)


def with_columns(row: Row, columns: dict[str, str]) -> Row:
    """The columns that the user named, under our names. An empty name for the prompt says that there is none."""
    named = {ours: look_up(row, theirs) for ours, theirs in columns.items() if theirs}
    used = set(map(field_name, columns.values()))
    if columns.keys() & {"chosen", "sample"}:
        others: tuple[str, ...] = (*PROMPT_FIELDS, "system") if "prompt" not in columns else ("system",)
        others += () if "score" in columns or "chosen" in columns else ("score", "helpfulness", "rating", "label")
    elif columns.get("prompt") == "" and row.keys() >= {"chosen", "rejected"}:
        others = ("chosen", "rejected")
    else:
        others = tuple(name for name in row if name not in PROMPT_FIELDS or "prompt" not in columns)
    return {name: row[name] for name in others if name in row and name not in used} | named


def source_rows(
    source: str, columns: dict[str, str], encoding: str | None, further: Iterable[str] = ()
) -> Iterable[tuple[str, Row]]:
    """`further` are other columns that the user has named."""
    named = [field_name(name) for name in (*columns.values(), *further) if name]
    others = [
        "response.?",
        "winner.*",
        "helpfulness",
        "rating",
        "humanref.",
        ".*chosen.*",
        ".*rejected.*",
        "completion",
    ]
    known = re.compile("|".join([KNOWN_FIELD.pattern, *PROMPT_FIELDS, *others, *map(re.escape, named)]))
    prompt_columns = [field_name(columns["prompt"])] if columns.get("prompt") else PROMPT_FIELDS

    def table(text: str) -> list[tuple[str, Row]]:
        try:
            return as_a_sheet(list(csv_rows(text, known)), prompt_columns)
        except NoHeader as error:
            fault = f"no header names a known column, and each once. It starts {text[:80]!r}"
            raise UserError(f"{fault}. If that is data, add a header line. Otherwise: {NAME_THEM}") from error

    if source.lower().endswith(".xlsx"):
        return table(sheet_as_csv(Path(source)))
    return files.read(source, False, encoding, table=table)


@dataclass
class Request:
    """What the user has said about the rows."""

    columns: dict[str, str]
    template: str | None
    responses: tuple[str, ...]
    winner: str | None
    winner_values: tuple[str, ...]
    prompts_only: bool

    def named(self) -> list[str]:
        paths = [*self.columns.values(), *template_fields(self.template or ""), *self.responses, self.winner or ""]
        return [name for path in paths if path for name in (path, *steps_of(path)[:1])]

    def applied_to(self, row: Row) -> Row:
        """The row in a known layout, as far as the user has named its columns."""
        result = row
        if self.template is not None:
            result = {name: row[name] for name in row if name not in PROMPT_FIELDS} | {
                "prompt": filled(self.template, row)
            }
        if self.winner is not None:
            values, given = list(map(as_value, self.winner_values)), as_value(look_up(row, self.winner))
            named = {"namedresponses": [look_up(row, name) for name in self.responses]}
            result = result | named | {"namedbest": values.index(given) if given in values else None}  # type: ignore[operator]
        return with_columns(result, self.columns) if self.columns else result


def as_value(cell: Any) -> str:
    """So that 1, 1.0 and " 1" are the same, and A and a."""
    return str(cell).strip().lower().removesuffix(".0")


def check_left(request: Request, given: Row, left: list[str], has_prompt: bool) -> None:
    """Refuse to lose a prompt, or a part of one, unless the user has named it. Only a rating can do without one."""
    if "prompt" in request.columns or request.template is not None:
        return
    if not has_prompt and (texts := [name for name in left if holds_text(name, look_up(given, name))]):
        remedy = "Name it with --prompt or --template, or pass --prompt '' if there is none"
        raise UserError(f"its prompt would be empty, though {', '.join(texts)} holds text. {remedy}")
    inner = [path for name in left for path, text in leaves(name, look_up(given, name)) if isinstance(text, str)]
    if nested := [path for path in inner if path.lower().endswith((".input", ".context"))]:
        first = next((name for name in given if field_name(name) in PROMPT_FIELDS), "prompt")
        both = shlex.quote(f"{{{first}}}\\n{{{nested[0]}}}")
        raise UserError(
            f"{nested[0]} may be a part of the prompt. Pass --template {both}, or --prompt {shlex.quote(first)}"
        )


def read_given(request: Request, given: Row) -> tuple[str, list[Found | str], Row, dict[str, list[str]]]:
    """A row's layout, its entries, its fields under plain names, and what became of each."""
    given = {name: messages_in_cell(value) for name, value in given.items()}
    row = Watched(request.applied_to({field_name(name): value for name, value in given.items()}))
    layout, reading = read_row(row, request.prompts_only)
    entries = list(reading)
    found = [entry for entry in entries if isinstance(entry, Found)]
    read = (row.read - request.columns.keys() - ({"prompt"} if request.template else set())) | {
        *map(field_name, request.named())
    }
    roles = field_roles(given, read, [x.prompt for x in found], [list(responses_of(x).values()) for x in found])
    if found:
        check_left(request, given, roles["left"], any(x.prompt or x.score is None for x in found))
    return layout, entries, row, roles if found else {}


def without_repeats(labels: list[Found]) -> list[Found]:
    """Where every label's responses start with its prompt."""
    rests = [repeated_prompt({"prompt": found.prompt} | responses_of(found)) for found in labels]
    if not all(rests):
        return labels
    print("The responses repeat their prompt, which is taken off them.")
    pairs = zip(labels, rests, strict=True)
    return [replace(x, **{"samples": list(rest.values())} if x.samples else rest) for x, rest in pairs]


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
    template: str | None = None,
    responses: tuple[str, ...] = (),
    winner: str | None = None,
    winner_values: tuple[str, ...] = (),
    keep: tuple[str, ...] = (),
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
        template: Builds the prompt from several fields, such as "{title}: {info.post}" or "{instances[0].input}".
        responses: The columns of the responses, where another column says which won.
        winner: That column.
        winner_values: Its value where the first response won, where the second won, and so on. Others are skipped.
        keep: Columns to write beside each label, for Label.columns.
    """
    if output.exists():
        raise UserError(f"{output} already exists.")
    if (chosen is None) != (rejected is None) or sum(map(bool, (chosen, sample or score, responses))) > 1:
        raise UserError("give --chosen with --rejected, or --responses with --winner, or --sample with --score.")
    if (responses or winner or winner_values) and not (winner and 1 < len(responses) == len({*winner_values})):
        raise UserError("give two or more --responses, a --winner, and for each response one of --winner-values.")
    if prompt is not None and template is not None:
        raise UserError("give --prompt or --template, not both.")
    given = dict(prompt=prompt, chosen=chosen, rejected=rejected, sample=sample, score=score)
    columns = {ours: theirs for ours, theirs in given.items() if theirs is not None}
    request = Request(columns, template, responses, winner, winner_values, prompts_only)
    usable: list[tuple[Found, Row]] = []  # each with the columns that go beside it
    layouts, skipped = Counter[str](), Counter[str]()
    roles: dict[str, dict[str, None]] = {"prompt": {}, "responses": {}, "label": {}, "left": {}}
    with blame(source):
        for where, row in source_rows(source, columns, encoding, [*request.named(), *keep]):
            files.check_size(where, row)
            with blame(where), blame("it lacks a field of its layout", KeyError):
                layout, entries, plain, its_roles = read_given(request, row)
                beside = {name: look_up(row, name) for name in keep}
            layouts[layout] += 1
            for role, names in its_roles.items():
                roles[role] |= dict.fromkeys(names)
            if layout == "prompts":  # reward functions may take the other columns
                beside |= {name: value for name, value in plain.items() if name not in PROMPT_FIELDS}
            for found in entries:
                if isinstance(found, str) or (not found.prompt and found.score is None):
                    skipped[found if isinstance(found, str) else "without a prompt"] += 1
                else:
                    usable.append((found, beside))
        if len(layouts) > 1 and layouts.keys() & {"prompts", "ratings"}:
            raise UserError(f"its rows hold different things: {dict(layouts)}. Convert them separately")
        if not usable:
            raise UserError(f"none of its {layouts.total()} rows is usable: {dict(skipped)}")
    labels = without_repeats([found for found, _ in usable])
    converted = [beside | written(found) for found, (_, beside) in zip(labels, usable, strict=True)]
    with atomic(output) as partial:
        partial.write_text("".join(json.dumps(row, default=str) + "\n" for row in converted))

    used = [list(roles["prompt"]), list(roles["responses"])]
    used.append([name for name in roles["label"] if name not in used[0] + used[1]])
    left = [name for name in roles["left"] if not any(name in names for names in (*used, keep))]
    print(f"Layout: {', '.join(layouts)}.\n{fields_line((used[0], used[1], used[2]), left)}")
    if chosen and (suspects := [name for name in left if re.search(LIKE_A_WINNER, field_name(name))]):
        flags = shlex.join(["--responses", chosen, str(rejected), "--winner", suspects[0], "--winner-values"])
        print(f"Warning: {suspects[0]} may say which response won. If it does, pass {flags} FIRST SECOND instead.")
    reasons = "".join(f"; {count} {reason}" for reason, count in skipped.items())
    counts = f"{len(converted)} converted, {skipped.total()} skipped{reasons}"
    print(f"First row: {repr(converted[0])[:600]}")
    print(f"{layouts.total()} rows hold {len(converted) + skipped.total()} entries: {counts}.")
    print(f"Wrote {len(converted)} rows to {output}, for {'--queries' if 'prompts' in layouts else '--labels'}.")


def main() -> None:
    run_tool(convert)


if __name__ == "__main__":
    main()
