"""Gives the tools one way to fail, and lets them run from a checkout, installed or not.

`pip install` makes this folder the package rlhf_tools. A tool that is run as a file imports this module by its bare
name instead, which gives the folder that same name, and makes the scripts beside it importable.
"""

import importlib.machinery
import importlib.util
import io
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

ROOT = Path(__file__).resolve().parent.parent

if not __package__:
    sys.path.insert(0, str(ROOT))
    package = importlib.machinery.ModuleSpec("rlhf_tools", None, is_package=True)
    package.submodule_search_locations = [str(Path(__file__).resolve().parent)]
    sys.modules["rlhf_tools"] = importlib.util.module_from_spec(package)
    sys.modules["rlhf_tools.checkout"] = sys.modules[__name__]


class UserError(Exception):
    """As in the scripts, for tools that need not wait for PyTorch to load."""


def run_tool(function: Callable[..., Any], argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must not crash a terminal that lacks its letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        tyro.cli(function, args=argv)
    except KeyboardInterrupt:
        sys.exit(130)
    except ModuleNotFoundError as error:
        print(f"Error: {error}. Install this project with its `benchmark` extra.", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        # By name, because each script has a class of its own.
        if not {"UserError", "OSError"} & {kind.__name__ for kind in type(error).__mro__}:
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def split_flags(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"{flag} {text!r} cannot be split into words: {error}.") from error
