"""The optional package beside the four scripts. `from rlhf_tools import load_run` opens a run in a notebook."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlhf_tools.commands.loaded_run import LoadedRun


def load_run(folder: str | Path) -> "LoadedRun":
    """A run's settings, data and models. Nothing in the folder is executed or changed."""
    from rlhf_tools.commands.loaded_run import LoadedRun  # only now, because it imports the scripts

    return LoadedRun(Path(folder))
