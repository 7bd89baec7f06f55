"""--labeler: putting questions to a function, and keeping each answer."""

import copy
import inspect
import json
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from rlhf_tools.errors import UserError, blame
from rlhf_tools.output import say

Row = dict[str, Any]


def attempts(folder: Path) -> int:
    return len(list(folder.glob("skipped-*.jsonl")))


def purpose(folder: Path) -> str:
    """Of the random draws, so that each attempt gets fresh samples."""
    return f"label {attempts(folder)}" if attempts(folder) else "label"


def set_aside_if_all_skipped(folder: Path) -> bool:
    path = folder / "labels.jsonl"
    if any(json.loads(line)["best"] is not None for line in path.read_bytes().splitlines()):
        return False
    path.rename(folder / f"skipped-{attempts(folder) + 1}.jsonl")
    if attempts(folder) % 3 == 0:
        raise UserError("--labeler skipped every item three times over. Pass --resume for fresh ones.")
    say("Every item was skipped, so there is nothing to learn from yet. Drawing fresh ones.")
    return True


def run_info(settings: Row, done_rounds: int, wanted: range, sources: Sequence[Any]) -> Row:
    """What a labeler may show to a person."""
    path = Path(settings["output_dir"], "labels.jsonl")
    lines = path.read_bytes().splitlines() if path.exists() else []
    return {
        "settings": settings,
        "saved": len(lines),
        "usable": sum(json.loads(line)["best"] is not None for line in lines),
        "round": done_rounds + (2 if wanted.start else 1),  # a round's labels come before its reward model
        "rounds": 1 + (settings["retrainings"] if settings.get("initial_labels") else 0),
        "round_size": len(wanted),
        "attempt": attempts(path.parent),
        "cut": [len(query) < getattr(query, "whole_length", 0) for query in sources],
    }


def columns_for(function: Callable[..., Any], queries: Iterable[Any]) -> Row:
    rows = [getattr(query, "columns", {}) for query in queries]
    names = [name for name in list(inspect.signature(function).parameters)[2:] if any(name in row for row in rows)]
    return {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}


def ask(labeler: Callable[..., Any], unasked: list[tuple[Row, Any]], settings: Row, rounds: int, wanted: range) -> None:
    """`unasked` has each row of labels.jsonl with its query."""
    questions, sources = map(list, zip(*unasked, strict=True))
    options = columns_for(labeler, sources)
    if "run_info" in inspect.signature(labeler).parameters:
        options["run_info"] = run_info(settings, rounds, wanted, sources)
    keep_answers(lambda *given: labeler(*given, **options), questions, settings)


def keep_answers(labeler: Callable[..., Any], questions: list[Row], settings: Row) -> None:
    """Each answer reaches the disk before the next is awaited."""
    candidates, count = [[question[f"sample{i}"] for i in range(4)] for question in questions], 0
    remedy = "Its answers so far are kept; pass --resume."
    failure = blame(f"--labeler {settings['labeler']} failed", remedy=remedy, in_user_code=True)
    with failure, Path(settings["output_dir"], "labels.jsonl").open("a", buffering=1) as file:
        for count, best in enumerate(labeler([question["query"] for question in questions], candidates), 1):
            if count > len(questions):
                raise UserError(f"it gave more than {len(questions)} answers")
            if best is not None and (not isinstance(best, Integral) or isinstance(best, bool) or best not in range(4)):
                raise UserError(f"it answered {best!r}, not 0, 1, 2, 3 or None")
            answer = {"best": None if best is None else int(best), "labeler": settings["labeler"]}
            file.write(json.dumps(questions[count - 1] | answer) + "\n")
            os.fsync(file.fileno())
        if count < len(questions):
            raise UserError(f"it gave {count} answers to {len(questions)} questions")
