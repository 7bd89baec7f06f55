"""Text files: their encoding, and the prompts or the book in one."""

import gzip
import re
from itertools import chain, pairwise
from pathlib import Path

from rlhf_tools.data.tables import KNOWN_FIELD, QUERY_FIELDS, field_name
from rlhf_tools.errors import UserError, at
from rlhf_tools.files import Row

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
ENCODINGS = (*UNICODE, "cp1252", "cp1251", "cp932", "gb18030")  # among more, short files are often mistaken
BOOK_LENGTH = 20_000  # characters, as in the scripts


def encoding_of(content: bytes, path: Path) -> str:
    """A file that is UTF-8 but for a few bytes is damaged, and not in another encoding."""
    import chardet

    text = content.decode(errors="replace")
    faults = text.count("\ufffd") - content.count("\ufffd".encode())
    if "\0" not in text and not faults:
        return "utf-8"
    if 0 < 5 * faults < len(re.findall("[^\0-\x7f\ufffd]", text)):
        line = text[: text.index("\ufffd")].count("\n") + 1
        raise UserError(f"it is UTF-8, but line {line} is damaged. Mend that line.")
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    if not found:
        raise UserError("this is not a text file. Save it as JSON, CSV, Parquet or plain text.")
    print(f"Reading {str(path)!r} as {found}. If that is wrong, pass --encoding.")
    return found


def read_text(path: Path, encoding: str | None = None) -> str:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        with at("it is a damaged .gz file", Exception):
            content = gzip.decompress(content)
    encoding = encoding or encoding_of(content, path)
    with at(f"it is not {encoding} text. Name its encoding with --encoding", (UnicodeError, LookupError)):
        text = content.decode(encoding)
    if "\0" in text:
        raise UserError("this is not a text file. Save it as JSON, CSV, Parquet or plain text.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def is_table(text: str) -> bool:
    """Whether a text starts with a header of one-word names, or has the same tabs in every line."""
    lines = [line for line in text[:100_000].split("\n")[:20] if line.strip()] or [""]
    cells = [cell.strip(' "') for cell in re.split("[\t,;|]", lines[0][:10_000])]
    is_prose = "\t" not in lines[0] and any(" " in cell for cell in cells) and re.search("[,;] ", lines[0])
    has_header = len(cells) > 1 and any(KNOWN_FIELD.fullmatch(field_name(cell)) for cell in cells)
    tabs = {line.strip().count("\t") for line in lines}
    has_tabs = len(lines) > 1 and len(tabs) == 1 and 0 not in tabs
    return has_tabs or (has_header and not is_prose)


def passages(text: str) -> list[str]:
    """The paragraphs of hard-wrapped text, otherwise its lines; without Project Gutenberg's licence or colour codes."""
    text = re.sub(r"\x1b\[[\d;]*[mK]", "", text)
    books = re.findall(r"(?ms)^\*\*\* ?START OF TH.*?$(.*?)(?:^\*\*\* ?END OF TH|\Z)", text)
    paragraphs = re.split(r"\n\s*\n", "\n\n".join(books or [text]).strip())
    blocks = [list(map(str.strip, paragraph.split("\n"))) for paragraph in paragraphs]
    breaks = list(chain(*map(pairwise, blocks)))
    mid_sentence = 0
    for above, below in breaks:
        mid_sentence += len(above) > 30 and above[-1] not in ".?!" and below[:1].islower()
    if len(blocks) > 1 and mid_sentence > len(breaks) / 2:
        return list(map(" ".join, blocks))
    return list(chain(*blocks))


def prose_rows(text: str) -> list[Row]:
    """A long, hard-wrapped text is one book. Any other has a query in each passage."""
    parts = passages(text)
    book = "\n".join(parts)
    if len(book) > BOOK_LENGTH and 2 * len(parts) < len(re.findall("(?m)^.", text)):
        return [{"text": book}]
    has_heading = parts[0].lower() in QUERY_FIELDS
    return [{"query": part} for part in parts[has_heading:]]
