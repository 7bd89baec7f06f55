"""Lets the tools in this folder import the scripts beside it, installed or not, and gives them one way to fail."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


class UserError(Exception):
    """As in the scripts, for tools that need not wait for PyTorch to load."""


def run_tool(function: Callable[..., Any], argv: list[str] | None = None) -> None:
    try:
        tyro.cli(function, args=argv)
    except Exception as error:
        if type(error).__name__ != "UserError":  # each script has a class of its own
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
