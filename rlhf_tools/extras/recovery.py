"""Clears away what a crash or a failing disk has left in a run's folder."""

import secrets
import shutil
import zipfile
from pathlib import Path

from rlhf_tools.errors import blame
from rlhf_tools.output import say


def is_whole(checkpoint: Path) -> bool:
    """A checkpoint is a zip file, which has a CRC-32 for each tensor."""
    with checkpoint.open("rb") as file:  # that it cannot be opened is no sign of damage
        try:
            return zipfile.ZipFile(file).testzip() is None
        except MemoryError:
            raise
        except Exception:
            return False


def set_damage_aside(folder: Path) -> None:
    """So that the newest checkpoint that is left is whole."""
    for partial in [*folder.glob(".partial*"), *folder.glob("*/.partial*")]:
        shutil.rmtree(partial)
    for path in sorted(folder.glob("checkpoints/*.pt"), reverse=True):
        with blame(f"cannot read {path}", OSError):
            if is_whole(path):
                return
        aside = path.rename(path.with_suffix(f".damaged-{secrets.token_hex(2)}"))
        say(f"Warning: {path} is damaged, and is kept as {aside.name}. Going back to before it.")
