"""Writing to the terminal and to the disk, for the extras and the commands."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from rlhf_tools.errors import blame


def say(text: str) -> None:
    """Once per run, around any progress bar, and in letters that the terminal has."""
    if os.environ.get("RANK", "0") == "0":
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives another name to write a file or folder under. It replaces `path` once it is whole."""
    with blame(f"cannot write {path}", OSError), tempfile.TemporaryDirectory("", ".partial", path.parent) as folder:
        yield Path(folder, path.name)
        if path.is_dir():
            path.rename(Path(folder, "old"))
        Path(folder, path.name).replace(path)
