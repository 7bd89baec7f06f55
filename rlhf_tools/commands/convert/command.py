"""Rewrite the labels or prompts of another tool or data set in a layout that --labels and --queries read.

rlhf-convert Anthropic/hh-rlhf labels.jsonl
rlhf-convert sheet.xlsx labels.jsonl --prompt Question --chosen Better --rejected Worse
"""

import json
import re
import shlex
from pathlib import Path

from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.commands.convert.conversion import Conversion
from rlhf_tools.commands.convert.request import Request
from rlhf_tools.commands.convert.source_rows import filled_down, source_rows
from rlhf_tools.data.tables import field_name
from rlhf_tools.errors import UserError, at, public
from rlhf_tools.files import write_whole

LIKE_A_WINNER = r"winner|label|prefer\w*|choice|better|best|vote|selected"


def check_flags(request: Request) -> None:
    columns = request.columns
    ways = ["chosen" in columns, "sample" in columns or "score" in columns, bool(request.responses)]
    if ("chosen" in columns) != ("rejected" in columns) or sum(ways) > 1:
        raise UserError("give --chosen with --rejected, or --responses with --winner, or --sample with --score.")
    if request.responses or request.winner or request.winner_values:
        count = len(request.responses)
        if not request.winner or count < 2 or len(set(request.winner_values)) != count:
            raise UserError("give two or more --responses, a --winner, and for each response one of --winner-values.")
    if "prompt" in columns and request.template is not None:
        raise UserError("give --prompt or --template, not both.")


def refuse_an_unused_winner(chosen: str, rejected: str, unused: list[str]) -> None:
    """Beside a column such as `winner`, --chosen may be only the first of the two responses."""
    for name in unused:
        if re.fullmatch(LIKE_A_WINNER, field_name(name)):
            flags = shlex.join(["--responses", chosen, rejected, "--winner", name, "--winner-values"])
            raise UserError(f"{name} may say which response won: pass {flags} FIRST SECOND, or else --keep it.")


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
    fill_down: bool = False,
    drop_repeated_prompt: bool = False,
) -> None:
    """Read SOURCE, a file, folder, glob, URL or Hub data set, and write OUTPUT as JSON Lines.

    Args:
        prompt: The column of the prompt, where the layout is not recognised.
        chosen: The column of the better response.
        rejected: The column of the worse response.
        sample: The column of a rated response.
        score: The column of its rating.
        prompts_only: Write prompts for --queries, with the other columns beside them, though the file may hold labels.
        encoding: Of a text file, such as cp1252 or utf-16. None is UTF-8.
        template: Builds the prompt from several fields, such as "{title}: {info.post}" or "{instances[0].input}".
        responses: The columns of the responses, where another column says which won.
        winner: That column.
        winner_values: Its value where the first response won, where the second won, and so on. Others are skipped.
        keep: Columns to write beside each label, for Label.columns.
        fill_down: An empty prompt is the one above it, as in a sheet whose cells were merged.
        drop_repeated_prompt: Every response starts with its prompt; take that off.
    """
    if output.exists():
        raise UserError(f"{output} already exists.")
    given = dict(prompt=prompt, chosen=chosen, rejected=rejected, sample=sample, score=score)
    columns = {ours: theirs for ours, theirs in given.items() if theirs is not None}
    request = Request(columns, template, responses, winner, winner_values, prompts_only)
    check_flags(request)

    conversion = Conversion()
    with at(public(source)):
        given_rows = source_rows(source, request, keep, encoding)
        if fill_down:
            given_rows = filled_down(given_rows, request)
        for where, row in given_rows:
            with at(where), at("it lacks a field of its layout", (KeyError, TypeError, AttributeError, IndexError)):
                conversion.add(request, row, keep, drop_repeated_prompt)
        conversion.check(request)
    if chosen and rejected:
        refuse_an_unused_winner(chosen, rejected, conversion.left)

    rows = conversion.rows()
    write_whole(output, "".join(json.dumps(row, default=str) + "\n" for row in rows))
    print(f"{conversion.report()}\nFirst row: {rows[0]!r:.600}")
    print(f"Wrote {len(rows)} rows to {output}, for {'--queries' if 'prompts' in conversion.layouts else '--labels'}.")


def main() -> None:
    run_tool(convert)


if __name__ == "__main__":
    main()
