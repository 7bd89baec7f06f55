"""The small files of a run's folder."""

import json
import os
from pathlib import Path
from typing import Any

from rlhf_tools.errors import at

Row = dict[str, Any]


def read_json(path: Path) -> Row:
    """Empty if there is no such file."""
    with at(f"cannot read {path}", (ValueError, TypeError, OSError)):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_log(path: Path) -> list[Row]:
    """The rows of a JSON Lines file, without a last line that a crash has torn."""
    lines = path.read_bytes().strip().splitlines() if path.exists() else []
    if lines and not lines[-1].endswith(b"}"):
        lines.pop()
    with at(f"{path} is damaged", (ValueError, TypeError)):
        return [dict(json.loads(line)) for line in lines if line.strip()]


def write_whole(path: Path, content: str | bytes) -> None:
    """A crash leaves the old file or the new one, never a part."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        with at(f"cannot write {path}", OSError), partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Row) -> None:
    write_whole(path, json.dumps(content, indent=2, default=str) + "\n")
