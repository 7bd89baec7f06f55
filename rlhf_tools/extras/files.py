"""Rows from what a script cannot read alone: other formats and encodings, folders, globs and saved data sets."""

import glob
import gzip
import hashlib
import itertools
import json
import os
import re
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import huggingface_hub

from rlhf_tools.errors import OtherLayout, UserError, blame
from rlhf_tools.extras.tables import (
    KNOWN_FIELD,
    MAX_ROW_CHARACTERS,
    QUERY_FIELDS,
    Row,
    Rows,
    as_a_sheet,
    csv_rows,
    field_name,
    with_token_ids,
)
from rlhf_tools.output import atomic, say

SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt")
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
ENCODINGS = (*UNICODE, "cp1252", "cp1251", "cp932", "gb18030")  # among more, short files are often mistaken
SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
TAB_HEADER = r"(?i)(.*\t)? *(query|prompt) *\t"  # the only table in a .txt file that releases 0.1 and 0.2 knew
COLOUR_CODE = rb"\x1b\[[\d;]*[mK]"
LABELS_MIRROR = "vwxyzjn/lm-human-preferences"
Table = Callable[[str], Rows]


def download(url: str) -> Path:
    """The cached copy's name holds its size, so a truncated copy is fetched again."""
    folder = huggingface_hub.cached_assets_path("rlhf-reference", hashlib.sha256(url.encode()).hexdigest()[:16])
    for path in folder.glob("[0-9]*"):
        if path.name.partition(".")[0] == str(path.stat().st_size):
            return path
    with urllib.request.urlopen(url, timeout=30) as response:
        content = response.read()
    path = folder / f"{len(content)}{''.join(Path(url.partition('?')[0]).suffixes[-2:])}"
    with atomic(path) as partial:  # the runs of a sweep download at once
        partial.write_bytes(content)
    return path


def of_task(source: str, task: str) -> str:
    """OpenAI's labels, and their mirror on the Hub, have a folder for each task."""
    if source == LABELS_MIRROR and not Path(source).exists():
        name = "online_45k" if task in ("tldr", "cnndm") else "offline_5k"
        return f"https://huggingface.co/datasets/{source}/resolve/main/{task}/{name}.json"
    return str(Path(source, task)) if os.path.isdir(Path(source, task)) else source


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, encoding: str | None = None) -> str:
    with blame("this file needs chardet", ImportError, "In this project's clone, run: pip install ."):
        import chardet

    content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    sample = re.sub(COLOUR_CODE, b"", content)  # which would pass for binary data
    found = encoding or chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=ENCODINGS)["encoding"]
    with blame(f"it is not {found} text", (UnicodeError, LookupError), "Name its encoding with --encoding."):
        text = content.decode(found) if found else "\0"
    if "\0" in text:
        kind = OtherLayout if path.suffix.lower() == ".xlsx" else UserError
        raise kind("this is not a text file. Save it as JSON, CSV, Parquet or plain text")
    if not re.match("(?i)utf.?8", str(found)) and not content.isascii():
        say(f"Reading {path} as {found}. If that is wrong, pass --encoding.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def json_rows(text: str) -> Iterator[Row]:
    """The items of an array, or objects one after another, however they are spread over lines."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,\ufeff]*")
    in_array = re.match(r"\s*\[", text)
    start, stop = in_array.end() if in_array else 0, len(text.rstrip())
    for number in itertools.count(1):
        start = gap.match(text, start).end()  # type: ignore[union-attr]
        if text[start : start + 1] == "]" and start == stop - 1 if in_array else start >= stop:
            return
        with blame(f"row {number} is not valid JSON, or is nested too deeply", (ValueError, RecursionError)):
            row, start = decoder.raw_decode(text, start)
        yield row if isinstance(row, dict) else {"text": row}


def numbered(rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def is_table(text: str) -> bool:
    """Whether a text starts with a header, or has the same tabs in every line. A single name may be a heading."""
    lines = [line for line in text[:100_000].split("\n")[:20] if line.strip()]
    names = [field_name(cell.strip('"')) for cell in re.split("[\t,;]", lines[0][:10_000])] if lines else []
    has_header = len(names) > 1 and any(map(KNOWN_FIELD.fullmatch, names)) and max(map(len, names)) < 40
    tabs = {line.strip().count("\t") for line in lines}
    return has_header or (len(lines) > 1 and len(tabs) == 1 and 0 not in tabs)


def file_rows(path: Path, prose: bool, encoding: str | None, table: Table | None = None, version: int = 3) -> Rows:
    if suffix_of(path) == ".parquet":
        from pyarrow.parquet import ParquetFile

        # Few rows at a time, because a small file can hold huge ones.
        return numbered(row for batch in ParquetFile(path).iter_batches(8) for row in batch.to_pylist())
    text = read_text(path, encoding)
    if not text or text.isspace():
        raise UserError("the file is empty")
    if re.match(r'\s*(\{\s*"|\[\s*[{"\[\]])', text) or suffix_of(path) in (".json", ".jsonl"):
        return numbered(json_rows(text))
    is_prose = not (is_table(text) if version > 2 else re.match(TAB_HEADER, text))
    if prose and is_prose and suffix_of(path) not in (".csv", ".tsv"):
        return [("the text", {"text": text})]
    if table:
        return table(text)
    rows = list(csv_rows(text))
    column = next((name for name in QUERY_FIELDS if rows and name in rows[0][1]), None)
    return as_a_sheet(rows) if version > 1 or column is None else with_token_ids(rows, column)


def data_files(folder: Path, split: str) -> list[Path]:
    """A folder's data files. Where they are named after splits, those of one split."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    files = [path for path in files if not any(part[0] in ".~" for part in path.relative_to(folder).parts)]
    kept = [path for path in files if suffix_of(path) in SUFFIXES and not re.match("(?i)readme|licen", path.name)]

    def named(words: str) -> list[Path]:
        return [path for path in kept if re.search(rf"(^|[\W_])({words})[\W_\d]", str(path.relative_to(folder)))]

    if split or named(SPLITS["train"]):
        kept = named(SPLITS.get(split or "train", re.escape(split)))
    if left_out := [str(path.relative_to(folder)) for path in files if path not in kept]:
        say(f"Reading {len(kept)} files of {folder}, but not these {len(left_out)}: {left_out[:5]}")
    return kept


def data_set_rows(name: str, config: str, split: str) -> Iterable[Row]:
    import datasets

    datasets.disable_progress_bars()
    if Path(name, "state.json").exists():  # from save_to_disk
        return datasets.load_from_disk(name)
    if Path(name, "dataset_dict.json").exists():
        return datasets.load_from_disk(str(Path(name, split or "train")))
    with blame("cannot be fetched", remedy="The flag also takes a local file; --preset small needs none."):
        return datasets.load_dataset(name, config or None, split=split or "train", streaming=True)


def is_on_hub(source: str) -> bool:
    name = source.partition(":")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not (
        os.path.exists(name) or suffix_of(Path(name)) in SUFFIXES
    )


def read(source: Path | str, prose: bool, encoding: str | None, version: int = 3, table: Table | None = None) -> Rows:
    """Each row, with its place. A file of `prose` is one row. `table` is another way to read a CSV file's text."""
    with blame("cannot be fetched", remedy="The flag also takes a local file."):
        path = download(str(source)) if re.match("https?://", str(source)) else Path(source).expanduser()
    if path.is_file():
        yield from file_rows(path, prose, encoding, table, version)
        return
    name, config, split, *_ = (str(path), "", "") if path.is_dir() else f"{path}::".split(":")
    folder = Path(name)
    card = folder / "README.md"
    is_data_set = (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()
    is_data_set |= folder.is_dir() and (bool(config) or (card.exists() and b"\nconfigs:" in card.read_bytes()))
    if is_data_set or is_on_hub(str(source)):
        yield from numbered(data_set_rows(name, config, split))
        return
    matches = (Path(match) for match in sorted(glob.glob(str(path), recursive=True)))
    files = data_files(folder, split) if folder.is_dir() else [match for match in matches if match.is_file()]
    if not files:
        raise UserError("the folder has no data file" if folder.is_dir() else "there is no such file")
    for file in files:
        with blame(str(file)):
            yield from ((f"{file}, {where}", row) for where, row in file_rows(file, prose, encoding, table, version))


def check_size(where: str, row: Row) -> None:
    if sum(len(name) + len(str(value)) for name, value in row.items()) > MAX_ROW_CHARACTERS:
        raise UserError(f"{where} is over the limit of {MAX_ROW_CHARACTERS:,} characters")
