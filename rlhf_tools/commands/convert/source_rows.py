"""The rows of the source, before any layout is read from them."""

import re

from rlhf_tools.commands.convert.found import PROMPT_FIELDS
from rlhf_tools.commands.convert.request import NAME_THEM, Request
from rlhf_tools.data import sources
from rlhf_tools.data.tables import KNOWN_FIELD, NoHeader, Rows, csv_rows, field_name
from rlhf_tools.errors import UserError
from rlhf_tools.files import Row

OTHER_FIELDS = "response.?|winner.*|helpfulness|rating|humanref.|.*chosen.*|.*rejected.*|completion"


def source_rows(source: str, request: Request, keep: tuple[str, ...], encoding: str | None) -> Rows:
    """In a table, the columns that the user has named count as known."""
    named = [re.escape(field_name(name)) for name in (*request.named(), *keep)]
    known = re.compile("|".join([KNOWN_FIELD.pattern, *PROMPT_FIELDS, OTHER_FIELDS, *named]))

    def table(text: str) -> Rows:
        try:
            return list(csv_rows(text, known))
        except NoHeader as error:
            fault = f"no header names a known column, and each once. It starts {text[:80]!r}"
            raise UserError(f"{fault}. If that is data, add a header line. Otherwise: {NAME_THEM}") from error

    rows = list(sources.read(source, None, encoding, table))
    if len(rows) == 1 and holds_rows_by_id(rows[0][1]):
        return [(f"the row {key!r}", row) for key, row in rows[0][1].items()]
    return rows


def holds_rows_by_id(whole: Row) -> bool:
    """Whether one object holds nothing but objects that all have the same fields."""
    if not all(isinstance(row, dict) for row in whole.values()):
        return False
    return len(whole) > 1 and len({frozenset(row) for row in whole.values()}) == 1


def filled_down(rows: Rows, request: Request) -> Rows:
    """For --fill-down: an empty prompt is the one above it."""
    names = [field_name(request.columns["prompt"])] if request.columns.get("prompt") else PROMPT_FIELDS
    above = None
    for where, row in rows:
        columns = {field_name(column): column for column in row}
        column = next((columns[name] for name in names if name in columns), None)
        if column is None:
            raise UserError(f"{where} has no prompt for --fill-down. Name its column with --prompt")
        if str(row[column] or "").strip():
            above = row[column]
        yield where, row | {column: above or ""}
