"""Rewrite the labels or prompts of another tool or data set in a layout that --labels and --queries read.

rlhf-convert Anthropic/hh-rlhf labels.jsonl
rlhf-convert sheet.xlsx labels.jsonl --prompt Question --chosen Better --rejected Worse
"""

import json
import re
import shlex
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.data import sources
from rlhf_tools.data.converted import responses_of, without_repeats, written
from rlhf_tools.data.field_use import look_up
from rlhf_tools.data.found import PROMPT_FIELDS, Found
from rlhf_tools.data.reader import fields_line
from rlhf_tools.data.request import NAME_THEM, Request, read_given
from rlhf_tools.data.tables import KNOWN_FIELD, NoHeader, Rows, as_a_sheet, csv_rows, field_name
from rlhf_tools.data.values import are_no_responses
from rlhf_tools.errors import UserError, at, printable
from rlhf_tools.files import Row, write_whole

LIKE_A_WINNER = r"winner|label|prefer\w*|choice|better|best|vote|selected"
OTHER_FIELDS = "response.?|winner.*|helpfulness|rating|humanref.|.*chosen.*|.*rejected.*|completion"


def source_rows(source: str, request: Request, keep: tuple[str, ...], encoding: str | None) -> Rows:
    """In a table, the columns that the user has named count as known."""
    named = [re.escape(field_name(name)) for name in (*request.named(), *keep)]
    known = re.compile("|".join([KNOWN_FIELD.pattern, *PROMPT_FIELDS, OTHER_FIELDS, *named]))
    prompt = request.columns.get("prompt")

    def table(text: str) -> Rows:
        try:
            return as_a_sheet(list(csv_rows(text, known)), [field_name(prompt)] if prompt else PROMPT_FIELDS)
        except NoHeader as error:
            fault = f"no header names a known column, and each once. It starts {text[:80]!r}"
            raise UserError(f"{fault}. If that is data, add a header line. Otherwise: {NAME_THEM}") from error

    return sources.read(source, False, encoding, table)


@dataclass
class Conversion:
    """What has been read so far."""

    found: list[Found] = field(default_factory=list)
    beside: list[Row] = field(default_factory=list)  # the columns that go with each
    layouts: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    roles: dict[str, dict[str, None]] = field(default_factory=dict)  # the fields, by what became of them

    def add(self, request: Request, row: Row, keep: tuple[str, ...]) -> None:
        layout, entries, plain, roles = read_given(request, row)
        self.layouts[layout] += 1
        for role, names in roles.items():
            self.roles.setdefault(role, {}).update(dict.fromkeys(names))
        beside = {name: look_up(row, name) for name in keep}
        beside |= {name: value for name, value in row.items() if field_name(name) == "split"}
        if layout == "prompts":  # reward functions may take the other columns
            beside |= {name: value for name, value in plain.items() if name not in PROMPT_FIELDS}
        for entry in entries:
            if isinstance(entry, str):
                self.skipped[entry] += 1
            elif not entry.prompt and entry.score is None:
                self.skipped["without a prompt"] += 1
            else:
                self.found.append(entry)
                self.beside.append(beside)

    def check(self, request: Request) -> None:
        if len(self.layouts) > 1 and self.layouts.keys() & {"prompts", "ratings"}:
            raise UserError(f"its rows hold different things: {dict(self.layouts)}. Convert them separately")
        if not self.found:
            raise UserError(f"none of its {self.layouts.total()} rows is usable: {dict(self.skipped)}")
        responses = [text for found in self.found for text in responses_of(found).values()]
        if are_no_responses(responses) and not request.named():
            raise UserError(f"its responses are only truth values or indices. {NAME_THEM}")

    def left(self, keep: tuple[str, ...]) -> list[str]:
        """The fields that were not used."""
        used = {*keep, "split", *self.roles["prompt"], *self.roles["responses"], *self.roles["label"]}
        return [name for name in self.roles["left"] if name not in used]

    def report(self, keep: tuple[str, ...]) -> str:
        prompt, responses = self.roles["prompt"], self.roles["responses"]
        label = [name for name in self.roles["label"] if name not in prompt | responses]
        fields = f"{fields_line(prompt, responses, label)} Not used: {', '.join(self.left(keep)) or 'none'}."
        reasons = "".join(f"; {count} {reason}" for reason, count in self.skipped.items())
        counts = f"{len(self.found)} converted, {self.skipped.total()} skipped{reasons}"
        entries = f"{self.layouts.total()} rows hold {len(self.found) + self.skipped.total()} entries: {counts}."
        return printable(f"Layout: {', '.join(self.layouts)}.\n{fields}\n{entries}")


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
    conversion = Conversion()
    with at(source):
        for where, row in source_rows(source, request, keep, encoding):
            with at(where), at("it lacks a field of its layout", (KeyError, TypeError, AttributeError, IndexError)):
                conversion.add(request, row, keep)
        conversion.check(request)
    suspects = [name for name in conversion.left(keep) if re.fullmatch(LIKE_A_WINNER, field_name(name))]
    if chosen and suspects:
        flags = shlex.join(["--responses", chosen, str(rejected), "--winner", suspects[0], "--winner-values"])
        raise UserError(f"{suspects[0]} may say which response won: pass {flags} FIRST SECOND, or else --keep it.")
    pairs = zip(conversion.beside, without_repeats(conversion.found), strict=True)
    rows = [beside | written(found) for beside, found in pairs]
    write_whole(output, "".join(json.dumps(row, default=str) + "\n" for row in rows))
    print(f"{conversion.report(keep)}\nFirst row: {rows[0]!r:.600}")
    print(f"Wrote {len(rows)} rows to {output}, for {'--queries' if 'prompts' in conversion.layouts else '--labels'}.")


def main() -> None:
    run_tool(convert)


if __name__ == "__main__":
    main()
