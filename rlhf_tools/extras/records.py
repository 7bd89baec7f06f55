"""A run's record of its code and of where its inputs lay."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rlhf_tools.output import atomic, say

Code = dict[str, tuple[Path, bytes]]  # by its role in the experiment
EXTRAS = "rlhf_tools.extras."


def located(spec: Any) -> Any:
    """A setting with its path made absolute, if it is one."""
    if not isinstance(spec, str):
        return spec
    file, colon, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    return f"{Path(file).expanduser().resolve()}{colon}{name}" if os.path.exists(os.path.expanduser(file)) else spec


def same_places(saved: dict[str, Any], now: dict[str, Any], names: Iterable[str]) -> list[str]:
    """The settings that name the same file as before, perhaps in other words or from another folder."""
    return [name for name in names if located(now[name]) == saved.get("paths", {}).get(name, located(saved[name]))]


def read_code(script: str, algorithm: Callable[..., Any] | None, settings: dict[str, Any]) -> Code:
    files = {"script": script, "algorithm": inspect.getsourcefile(algorithm) if algorithm else None}
    files |= {role: str(settings.get(role)).rpartition(":")[0] for role in ("reward", "judge", "labeler")}
    files |= {name: module.__file__ for name, module in sys.modules.items() if name.startswith(EXTRAS)}
    paths = {role: Path(file).expanduser().resolve() for role, file in files.items() if file}
    return {role: (path, path.read_bytes()) for role, path in paths.items() if path.is_file()}


def keep(folder: Path, config: dict[str, Any], code: Code, state: dict[str, Any], sources: Iterable[str]) -> None:
    """Copy the code into the folder. Note in `config` what it is, and when a resumed run changed it."""
    config.setdefault("paths", {name: located(config.get(name)) for name in sources})
    (folder / "code").mkdir(exist_ok=True)
    before, edited = config.get("code", {}), []
    for role, (_, text) in code.items():
        path = folder / ("script.py" if role == "script" else f"code/{role}.py")
        if path.exists() and (old := path.read_bytes()) != text:
            edited.append(role)
            path.replace(folder / f"code/{role}-{hashlib.sha256(old).hexdigest()[:8]}.py")
        if not path.exists():
            with atomic(path) as partial:
                partial.write_bytes(text)
    now = {role: {"path": str(path), "sha256": hashlib.sha256(text).hexdigest()} for role, (path, text) in code.items()}
    config["code"] = before | now
    if edited:
        names = ", ".join(dict.fromkeys(code[role][0].name for role in edited))
        say(f"Warning: {names} is not the code that this run had. Any steps that are left use the new code.")
        place = {"reward_steps": state["reward_steps"], "updates": state.get("ppo", {}).get("step", 0)}
        config.setdefault("code_changes", []).append(place | {"changed": edited, "before": before})
    for name, size in state["log_sizes"].items():
        if not (folder / name).exists() or (folder / name).stat().st_size < size:
            say(f"Warning: {folder / name} lacks rows from before the checkpoint. Training is not affected.")
