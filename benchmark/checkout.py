"""Lets the files beside it run in a clone that has not been installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an install comes first

from rlhf_tools.command_line import run_tool, split_flags  # noqa: E402
from rlhf_tools.errors import UserError  # noqa: E402

__all__ = ["ROOT", "UserError", "run_tool", "split_flags"]
