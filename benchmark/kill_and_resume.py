"""Kill a run again and again, resume it each time, and check that it ends bit for bit like an unbroken one.

python benchmark/kill_and_resume.py runs/kills --flags="--preset small --save-interval 1"
"""

import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf_tools.commands.command_line import run_tool, split_flags
from rlhf_tools.errors import UserError
from rlhf_tools.files import read_log

ROOT = Path(__file__).resolve().parents[1]


def results(folder: Path) -> dict[str, Any]:
    """The weights and logs, without the clock's readings."""
    found: dict[str, Any] = {path.parent.name: path.read_bytes() for path in folder.glob("*/model.safetensors")}
    for path in folder.glob("*.jsonl"):
        found[path.name] = [{k: v for k, v in row.items() if not k.startswith("elapsed/")} for row in read_log(path)]
    return found


def progress_of(folder: Path) -> list[list[Any]]:
    return [read_log(folder / name) for name in ("reward_metrics.jsonl", "metrics.jsonl")]


def versions(folder: Path, pattern: str) -> set[tuple[Path, int]]:
    with suppress(FileNotFoundError):  # a save has just renamed it
        return {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern)}
    return set()


def kill_and_resume(output_dir: Path, /, flags: str = "", kills: int = 20, seed: int = 0) -> None:
    """Train into OUTPUT_DIR/unbroken and OUTPUT_DIR/killed.

    Args:
        flags: For train_policy_sentiment.py, in quotes. The run must save more often than there are kills.
        kills: How many. Every other one comes during a save, the rest at a random moment after one.
        seed: For those moments.
    """
    if output_dir.exists():
        raise UserError(f"{output_dir} already exists.")
    command = [
        sys.executable,
        str(ROOT / "train_policy_sentiment.py"),
        *split_flags("--flags", flags),
        "--resume",
        "--output-dir",
    ]
    unbroken, killed, generator = output_dir / "unbroken", output_dir / "killed", random.Random(seed)
    started = time.monotonic()
    if subprocess.call([*command, unbroken], stdout=subprocess.DEVNULL):
        raise UserError("the unbroken run failed; its message is above.")
    between_saves = (time.monotonic() - started) / sum(map(len, progress_of(unbroken)))
    for kill in range(kills):
        pattern = "checkpoints/.partial*/*" if kill % 2 else "checkpoints/last.pt"
        before = versions(killed, pattern)
        process = subprocess.Popen([*command, killed], stdout=subprocess.DEVNULL)
        while process.poll() is None and not versions(killed, pattern) - before:
            time.sleep(0.001)
        time.sleep(0 if kill % 2 else generator.uniform(0, 2 * between_saves))
        if process.poll() is not None:
            raise UserError(f"the run ended with code {process.returncode} after {kill} kills.")
        process.kill()
        process.wait()
        steps = list(map(len, progress_of(killed)))
        torn = ", inside a save" if list(killed.glob("checkpoints/.partial*")) else ""
        print(f"Kill {kill + 1}: after {steps[0]} reward steps and {steps[1]} updates{torn}", flush=True)
    subprocess.run([*command, killed], check=True, stdout=subprocess.DEVNULL)
    expected, actual = results(unbroken), results(killed)
    if different := [name for name in expected if actual.get(name) != expected[name]]:
        sys.exit(f"Different after {kills} kills: {', '.join(different)}")
    print(f"Identical after {kills} kills: {', '.join(sorted(expected))}")


if __name__ == "__main__":
    run_tool(kill_and_resume)
