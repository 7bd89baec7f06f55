"""Lets the runs of releases 0.1 and 0.2 go on under the rules that they started with."""

import hashlib
import heapq
import itertools
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlhf_tools.extras.tables import QUERY_FIELDS, Row, Rows

TUNED = ("num_labels", "total_episodes", "kl_coef", "lr", "eval_episodes")


def upgraded(saved: Row) -> Row:
    """An args.json, with what later releases record."""
    if "inherited" in saved:
        return saved
    is_policy, is_legacy = "total_episodes" in saved, saved.get("legacy_data", True)
    inherited = {"legacy_data": is_legacy, "data_version": 1 if is_legacy else 2}
    inherited |= {"centre_scores": False} if is_policy else {}
    facts = {"stage": "policy" if is_policy else "reward", "inherited": inherited}
    return {"mixed_precision": "no"} | saved | inherited | facts


def own_preset(given: Row) -> Row:
    """The values that the run in --output-dir has for settings of the small preset that were tuned since."""
    with suppress(OSError, ValueError, TypeError, KeyError):  # the script reports a folder that cannot be resumed
        saved = upgraded(json.loads(Path(given["output_dir"], "args.json").read_bytes()))
        if saved["preset"] == "small" and saved["inherited"]["data_version"] < 3:
            return {name: saved[name] for name in TUNED if name in given}
    return {}


def clean_article(text: str) -> str:
    """Of CNN/DM, as release 0.1 did."""
    stamp = r"(UPDATED:|Last updated at).{0,50}?\d{4}\s*\.?"
    byline = r"By\s+\..{0,100}?\s\.\s"
    dateline = r"[^.\n]{0,50}\((CNN|Reuters|AP)[^)]{0,20}\)\s*(--)?|[^.\n]{0,50}\([\w .]{1,30}\)\s*--"
    text = re.sub(rf"(?s)\A(.{{0,300}}?{stamp}|{byline}|{dateline})", "", text.strip().removesuffix("TL;DR:"))
    return re.sub(r"\n\s*\n", "\n\n", text).strip()


def split_books(
    rows: Rows, settings: Row, passages: Callable[[str], list[str]], rng: Callable[..., np.random.Generator]
) -> Rows:
    """Release 0.1 took no windows. For 0.2, the first row decided whether all rows are books."""

    def parts_of(where: str, row: Row) -> tuple[list[str], bool]:
        """Its passages, if it is a text file or a book, and whether it is a book."""
        text = str(row["text"]) if row.keys() & set(QUERY_FIELDS) == {"text"} else ""
        if not where.endswith("the text"):
            return (passages(text), True) if len(text) > 20_000 else ([], False)
        return passages(text), len(text) > 20_000 and 2 * len(passages(text)) < len(re.findall("(?m)^.", text))

    def windows(books: Rows) -> Iterator[tuple[float, str]]:
        width = 8 * settings["query_length"]
        for number, (_, row) in enumerate(books):
            book = "\n".join(passages(str(next((row[name] for name in QUERY_FIELDS if row.get(name)), ""))))
            generator = rng(0, "book", number)
            for start in range(int(generator.integers(width)), len(book), width):
                yield generator.random(), book[start : start + width]

    rows = iter(rows)
    first = list(itertools.islice(rows, 1))
    takes_windows = settings["start_text"] is not None and not settings["legacy_data"] and settings["data_version"] == 2
    if takes_windows and first and parts_of(*first[0])[1]:
        chosen = heapq.nsmallest(settings["max_queries"], windows(itertools.chain(first, rows)))
        yield from (("a window", {"query": text}) for _, text in chosen)
        return
    for where, row in itertools.chain(first, rows):
        rest = {name: value for name, value in row.items() if name != "text"}
        yield from [(where, rest | {"query": part}) for part in parts_of(where, row)[0]] or [(where, row)]


def digest_of(texts: Iterable[str]) -> Any:
    return hashlib.sha256("".join(texts).encode())


def hashes(labels: Any, queries: list[Any], output_dir: str | None) -> dict[str, Any]:
    """These releases took their digests over the tokens, as Python prints them."""
    printed = (
        f"Label(kind={x.kind!r}, query={array('i', x.query)!r}, responses={x.responses!r}, target={x.target!r})"
        for x in (labels.trained + labels.held_out if labels else [])
    )
    bare = digest_of(repr(array("i", query)) for query in queries)
    with_columns = digest_of(f"{array('i', query)!r}{query.columns or ''}" for query in queries)
    path = Path(str(output_dir), "args.json")  # its functions may have taken no columns then
    was_bare = path.exists() and json.loads(path.read_bytes()).get("queries_digest") == bare.hexdigest()[:16]
    return {"labels": digest_of(printed), "queries": bare if was_bare else with_columns}
