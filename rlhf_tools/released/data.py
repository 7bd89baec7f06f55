"""Released names for tokens, files, queries and labels."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from rlhf_tools.errors import OtherLayout, UserError
from rlhf_tools.extras import advice, files, layouts, reading
from rlhf_tools.extras.tables import QUERY_FIELDS, Row, Rows, field_name

NAMES = """BOOK_CHARACTERS NEEDS_CONVERTER NoUsableLabel well_formed load_config find_end_tokens check_sizes
without_licence numbered file_rows read_rows standard_layout gpt2_ids to_text text_hash chat_query cleaned
are_its_tokens split_key encoded_ahead report_labels fitting_flags is_book book_windows windows_cache query_rows
labels_of_task"""
BOOK_CHARACTERS = 20_000
NEEDS_CONVERTER = "The converter reads other layouts"
NoUsableLabel = UserError


def well_formed(text: str) -> str:
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


def load_config(script: Any, name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(script.home_of(name), trust_remote_code=False)


def find_end_tokens(script: Any, args: Any, codec: Any, config: Any) -> list[int]:
    return script.load_codec(args).end_tokens


def check_sizes(args: Any, codec: Any, config: Any) -> None:
    length = len(codec.prefix) + args.query_length + len(codec.suffix) + args.response_length
    advice.check_sizes(vars(args), config, length)


def without_licence(text: str) -> str:
    before, *books = re.split(r"(?m)^\*\*\* ?START OF TH.*", text)
    return "\n\n".join(re.split(r"(?m)^\*\*\* ?END OF TH.*", book)[0] for book in books or [before])


def numbered(rows: Iterable[Row]) -> Rows:
    return files.numbered({field_name(name): value for name, value in row.items()} for row in rows)


def as_released(script: Any, rows: Rows) -> Rows:
    """With plain field names, and a text file in passages."""
    for where, row in rows:
        if where.endswith("the text"):
            yield from numbered({"query": part} for part in script.passages(row["text"]))
        else:
            files.check_size(where, row)
            yield where, {field_name(name): value for name, value in row.items()}


def file_rows(script: Any, path: Path, plain_text: bool, encoding: str | None, table: Any) -> Rows:
    return as_released(script, files.file_rows(path, plain_text, encoding, table))


def read_rows(script: Any, source: str, plain_text: bool = False, encoding: Any = None, table: Any = None) -> Rows:
    return as_released(script, files.read(source, plain_text, encoding, table=table))


def standard_layout(row: Row, chat: bool = False) -> Row:
    try:
        found, _, _ = layouts.in_own_fields(row, True, chat)
    except OtherLayout:
        if "chosen" in row and "rejected" in row:
            raise
        found, _, _ = layouts.in_own_fields(row, False, chat)
    if "score" in found and "sample" not in found and found.keys() & set(QUERY_FIELDS) == {"text"}:
        found |= {"sample": found["text"], "query": ""}
    if "chosen" in found and "rejected" in found:
        found |= {"sample0": found.pop("chosen"), "sample1": found.pop("rejected"), "best": 0, "ordered": True}
    return found | {"query": next((found[name] for name in QUERY_FIELDS if found.get(name) is not None), "")}


def gpt2_ids(script: Any, value: Any) -> list[int]:
    if not isinstance(value, list):
        raise UserError(f"{str(value)[:60]!r} is no list of GPT-2 token ids")
    return script.to_tokens(script.gpt2_codec(), value)


def to_text(script: Any, value: Any, clean: Callable[[str], str] = str) -> str:
    if isinstance(value, str | int | float | None):
        return clean("" if value is None else str(value))
    return script.gpt2_codec().decode(gpt2_ids(script, value))


def text_hash(script: Any, tokens: Sequence[int]) -> int:
    return script.as_query([], tokens).origins[0]


def chat_query(script: Any, args: Any, codec: Any, messages: list[Row]) -> Any:
    return script.make_query(replace(args, chat=True), codec, messages, False)


def cleaned(script: Any, task: str, text: str, legacy: bool) -> str:
    return script.clean_text(task, text, legacy)


def are_its_tokens(codec: Any, sampled: Any, query: Any, responses: list[Any]) -> bool:
    if not isinstance(sampled, list) or len(sampled) != len(responses) + 1 or not isinstance(query, str):
        return False
    pairs = zip(sampled[1:], responses, strict=True)
    return all(text in (codec.response_text(tokens), codec.decode(tokens)) for tokens, text in pairs)


def split_key(script: Any, query: Sequence[int]) -> Any:
    return script.names_of(query)[0]


def encoded_ahead(args: Any, codec: Any, rows: Rows) -> Rows:
    return ((where, row) for where, _, row in reading.encoded_ahead(((where, x, x) for where, x in rows), codec))


def report_labels(script: Any, args: Any, labels: Any, cut: Counter[str], winners: Counter[float]) -> None:
    report = "Labels: {read} read, {trained} to train on, {held_out} held out by query, {skipped} skipped."
    script.say(report.format(**labels.counts()))
    advice.on_labels(vars(args) | {"dry_run": False}, None, labels.trained + labels.held_out, labels.skipped, cut)
    layouts.warn_of_winners(winners, len(labels.trained[0].responses))


def fitting_flags(args: Any, cut: Counter[str]) -> str:
    return advice.fitting_flags(vars(args), cut["longest query"], cut["longest response"])


def is_book(row: Row) -> bool:
    return row.keys() & set(QUERY_FIELDS) == {"text"} and len(str(row["text"])) > BOOK_CHARACTERS


def with_query(rows: Rows) -> Iterator[tuple[str, Row]]:
    return ((where, {"query": row["text"]} if row.keys() == {"text"} else row) for where, row in rows)


def book_windows(script: Any, args: Any, source: str, rows: Rows) -> Rows:
    books = ((where, {"text": standard_layout(row)["query"].ljust(BOOK_CHARACTERS + 1)}) for where, row in rows)
    return with_query(script.split_books(replace(args, start_text=args.start_text or "."), books))


def windows_cache(args: Any, source: str) -> Path | None:
    if not files.is_on_hub(source):
        return None
    folder = huggingface_hub.cached_assets_path("rlhf-reference", "books", source)
    return folder / f"{args.max_queries}x{args.query_length}.jsonl"


def query_rows(script: Any, args: Any, source: str) -> Iterator[tuple[str, Row]]:
    rows = with_query(script.split_books(args, script.source_rows(args, source, prose=True)))
    return itertools.starmap(lambda where, row: (where, {field_name(k): v for k, v in row.items()}), rows)


def labels_of_task(args: Any, source: str) -> str:
    return source if args.legacy_data else files.of_task(source, args.task)
