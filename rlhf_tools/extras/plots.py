"""A run's curves.png."""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any

from rlhf_tools.extras.memory import return_freed_memory
from rlhf_tools.output import atomic

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("plots need matplotlib")

OBJECTIVES = ("score", "judge", "kl", "entropy", "distinct_bigrams", "penalty_rate", "response_length")


def rows_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def plot_curves(folder: Path) -> None:
    return_freed_memory()
    from matplotlib.figure import Figure  # only now, so that it adds nothing to the run's peak

    updates, held_out = rows_of(folder / "metrics.jsonl"), rows_of(folder / "eval_metrics.jsonl")
    panels = [(rows_of(folder / "reward_metrics.jsonl"), "train_reward/minibatch/loss", "global_step")]
    panels += [(updates, f"objective/{name}", "elapsed/episodes") for name in OBJECTIVES]
    panels += [(updates, "ppo/policy/clipfrac", "elapsed/episodes")]
    panels = [(rows, name, x) for rows, name, x in panels if rows and name in rows[0]]
    columns, lines = max(1, min(len(panels), 4)), max(1, math.ceil(len(panels) / 4))
    figure = Figure((3.6 * columns, 2.8 * lines), layout="constrained")
    for place, (rows, name, x) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, place, title=name, xlabel=x.removeprefix("elapsed/"))
        axes.plot([row[x] for row in rows], [row[name] for row in rows], marker="." if len(rows) < 20 else "")
        if held_out and (twin := name.replace("objective/", "eval/")) in held_out[0]:
            axes.plot([row[x] for row in held_out], [row[twin] for row in held_out], "o--", label="held out")
            axes.legend()
    with atomic(folder / "curves.png") as partial:
        figure.savefig(partial)
