"""Gives the commands one way to start and to fail."""

import io
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tyro

from rlhf_tools.errors import UserError, printable


@contextmanager
def refusals() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must not crash a terminal that lacks its letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except ModuleNotFoundError as error:
        print(f"Error: {error}. Install this project with its `benchmark` extra.", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        if not isinstance(error, OSError | UserError) and type(error).__name__ != "UserError":  # a script has its own
            raise
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


def run_tool(function: Callable[..., Any], argv: list[str] | None = None) -> None:
    with refusals():
        tyro.cli(function, args=argv)


def split_flags(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"{flag} {text!r} cannot be split into words: {error}.") from error
