"""CSV files, as spreadsheets and people write them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from rlhf_tools.errors import OtherLayout, UserError
from rlhf_tools.output import say

Row = dict[str, Any]
Rows = Iterable[tuple[str, Row]]  # each with its place, for messages
MAX_ROW_CHARACTERS = 10_000_000  # room for a whole book
QUERY_FIELDS = ("query", "prompt", "post", "article", "text")
KNOWN_FIELD = re.compile("|".join(QUERY_FIELDS) + r"|chosen|rejected|sample\d*|best|score|difference")


class NoHeader(OtherLayout):
    """No line near the top of a table names a known column."""


@lru_cache(4096)
def field_name(header: str) -> str:
    return re.sub(r"[\s_-]", "", header).lower()


def csv_rows(text: str, known_field: re.Pattern[str] = KNOWN_FIELD) -> Iterator[tuple[str, Row]]:
    """The header is the line near the top that names most known fields. It also gives away the delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = io.StringIO(text)
    candidates = []
    for (skip, line), delimiter in itertools.product(enumerate(itertools.islice(lines, 20), 1), ",;\t|"):
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
        spaced = line[0] != " " and 0 < line.count(delimiter) == line.count(delimiter + " ")  # typed as "a, b, c"
        known = [name for name in map(field_name, cells) if known_field.fullmatch(name)]
        candidates.append((known, cells, skip, delimiter, spaced))
    known, cells, skip, delimiter, spaced = max(candidates, key=lambda candidate: len(candidate[0]))
    if not known or len(set(known)) < len(known):
        fault = f"no header names {' or '.join(QUERY_FIELDS)}, and each field once. It starts {text[:80]!r}"
        raise NoHeader(f"{fault}. If that is data, add a header line that names the columns")
    plain = list(map(field_name, cells))
    header = [name if name in known else cell.strip() for name, cell in zip(plain, cells, strict=True)]
    lines.seek(0)
    reader = csv.reader(itertools.islice(lines, skip, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    where = skip + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"line {where} has more fields than the header. Quote text that has a {delimiter!r}")
            row = dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
            if delimiter == ";":  # the sign of a locale with decimal commas
                row |= {name: row[name].replace(",", ".") for name in ("score", "difference") if name in row}
            repeats_header = len(cells) == len(plain) and all(map(is_name, cells, plain))
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield f"line {where}", row
            where = skip + reader.line_num + 1
    except csv.Error as error:
        fault = f"has a stray quote, or a cell above the limit of {MAX_ROW_CHARACTERS:,} characters"
        raise UserError(f"line {where} {fault} ({error})") from error


def is_name(cell: str, name: str) -> bool:
    return len(cell) < 2 * len(name) + 10 and field_name(cell) == name


def as_a_sheet(table: list[tuple[str, Row]], columns: Sequence[str] = QUERY_FIELDS) -> list[tuple[str, Row]]:
    """What only the whole table shows: a closing total, prompts written once for several rows, cells of token ids."""
    rows = [row for _, row in table]
    column = next((name for name in columns if rows and name in rows[0]), None)
    if column is None:
        return table
    first = next((index for index, row in enumerate(rows) if row[column].strip()), len(rows))
    gaps = [index for index in range(first, len(rows)) if not rows[index][column].strip()]
    is_rated_text = column == "text" and "score" in rows[0] and "sample" not in rows[0]
    if is_rated_text and re.fullmatch(r"(?i) *((grand )?total|sum|average|mean):? *", rows[-1][column]):
        say(f"Leaving out {table[-1][0]}, which seems to be the sheet's {rows[-1][column]!r} and no rating.")
        return table[:-1]
    if len(gaps) >= max(2, len(rows) / 10) and not is_rated_text:  # fewer are more likely to be slips
        for index in gaps:
            rows[index][column] = rows[index - 1][column]
        say(f"{len(gaps)} empty {column} cells, from {table[gaps[0]][0]} on, are read as the {column} above them.")
    return with_token_ids(table, column)


def with_token_ids(table: list[tuple[str, Row]], column: str) -> list[tuple[str, Row]]:
    rows = [row for _, row in table]
    names = [name for name in rows[0] if name == column or re.fullmatch(r"chosen|rejected|sample\d*", name)]
    all_lists = all(re.fullmatch(r"\[\d+(, ?\d+)*\]", row[name]) for row in rows for name in names)
    if all_lists and any(max(json.loads(row[column])) >= 256 for row in rows):  # lower ids are single bytes
        for row in rows:
            row |= {name: json.loads(row[name]) for name in names}
    return table
