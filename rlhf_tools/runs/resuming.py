"""A resume from another directory spells the same files in other ways."""

import argparse
import os
from pathlib import Path

from rlhf_tools.errors import UserError
from rlhf_tools.files import read_json

SOURCES = ("base_model", "queries", "labels", "judge", "labeler", "reward", "reference_model")  # each may be a path


def located(spec: str) -> str | None:
    """A setting with its path made absolute, if it is one."""
    file, colon, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = Path(file).expanduser()
    return f"{path.resolve()}{colon}{name}" if os.path.exists(path) else None


def with_recorded_paths(words: list[str]) -> list[str]:
    """The command line, with each path that is one of the stopped run's spelt as that run has recorded it."""
    if "--resume" not in words:
        return words
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in "output_dir", *SOURCES:
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", nargs="?")
    given = vars(parser.parse_known_args(words)[0])
    if not given["output_dir"]:
        raise UserError("--resume needs the run's folder, as --output-dir.")
    words = list(words)
    for name, path in read_json(Path(given["output_dir"], "args.json")).get("paths", {}).items():
        if given.get(name) and located(given[name]) == path:
            words += [f"--{name.replace('_', '-')}", path]  # the last of two flags counts
    return words
