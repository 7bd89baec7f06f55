"""Speed-ups for reading data."""

import gc
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub
from tqdm import tqdm

from rlhf_tools.extras.files import is_on_hub
from rlhf_tools.extras.tables import KNOWN_FIELD, Row, Rows
from rlhf_tools.output import atomic

Entry = tuple[str, Row, Row]  # a row's place, the row as it was given, and in our own fields


def next_chunk(entries: Iterator[Any], most: int = 1000) -> list[Any]:
    """Of entries that end with a row. Fewer, if the rows are long."""
    chunk, size = [], 0
    for entry in itertools.islice(entries, most):
        chunk.append(entry)
        size += sum(len(value) for value in entry[-1].values() if isinstance(value, str | list))
        if size > 2_000_000:
            break
    return chunk


def encoded_ahead(entries: Iterable[Entry], codec: Any) -> Iterator[Entry]:
    """The same entries. While each is in use, `codec` has its texts ready. A slow source gets a progress bar."""
    entries, pause = iter(entries), 0.1 if sys.stdout.isatty() else 30
    chunk = next_chunk(entries)  # before the bar, which a message about the file would make appear
    bar = tqdm(desc="Reading rows", file=sys.stdout, delay=1, leave=False, mininterval=pause)
    with bar, without_collection():
        while chunk:
            cells = (value for *_, row in chunk for name, value in row.items() if KNOWN_FIELD.fullmatch(name))
            encode_ahead(codec, [text for text in cells if isinstance(text, str) and len(text) < 5000])
            yield from chunk
            bar.update(len(chunk))
            chunk = next_chunk(entries)
    encode_ahead(codec, [])


def encode_ahead(codec: Any, texts: list[str]) -> None:
    """One call for many texts is several times as fast."""
    codec.ready = {}
    if texts and codec.tokenizer.is_fast:
        codec.encode("")  # takes any truncation or padding off the backend
        texts = [text.encode(errors="replace").decode() for text in texts]
        encodings = codec.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        codec.ready = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}


@contextmanager
def without_collection() -> Iterator[None]:
    """Rows hold no cycles, and looking for some among all the libraries' objects takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cached_windows(rows: Rows, source: str, settings: Row) -> Rows:
    """The books of a Hub data set are gigabytes, so they are read only once."""
    if settings["start_text"] is None or settings["legacy_data"] or not is_on_hub(source):
        yield from rows
        return
    name = "{max_queries}x{query_length}-{data_version}.json".format(**settings)
    path = huggingface_hub.cached_assets_path("rlhf-reference", "books", source) / name
    if not path.exists():
        rows = iter(rows)
        first = list(itertools.islice(rows, 1))
        if not first or first[0][0] != "a window":  # windows come after all other rows
            yield from itertools.chain(first, rows)
            return
        with atomic(path) as partial:
            partial.write_text(json.dumps([*first, *rows]))
    yield from json.loads(path.read_text())
