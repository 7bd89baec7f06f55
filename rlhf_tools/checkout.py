"""The released place of these names."""

from pathlib import Path

from rlhf_tools.command_line import run_tool, split_flags
from rlhf_tools.errors import UserError

ROOT = Path(__file__).resolve().parent.parent
__all__ = ["ROOT", "UserError", "run_tool", "split_flags"]
