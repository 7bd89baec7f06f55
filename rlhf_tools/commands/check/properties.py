"""What must hold for any sound experiment. Each function returns what it has found wrong, or nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rlhf_tools import load_run
from rlhf_tools.commands.check import planted
from rlhf_tools.commands.check.runner import Runner
from rlhf_tools.files import Row, read_json, read_log

ROUNDING = 0.01  # of the distance that training has moved the weights; rounding gives about 0.0001
LONGER: Row = {
    "num_labels": 1200,
    "reward_batch_size": 24,
    "total_episodes": 640,
    "batch_size": 32,
    "eval_episodes": 128,
}


@dataclass
class Copy:
    """The file under test, with its flags."""

    runner: Runner
    own_words: list[str]
    settings: Row  # the check's own, which come last and so win
    known_flags: str  # its --help

    def has(self, name: str) -> bool:
        return f"--{name.replace('_', '-')} " in self.known_flags

    def words(self, name: str, changes: Row) -> list[str]:
        settings = self.settings | changes | {"output_dir": self.runner.folder / name}
        flags = [f"--{flag.replace('_', '-')}={value}" for flag, value in settings.items() if self.has(flag)]
        return [*self.own_words, *flags, "--resume"]

    def train(self, name: str, processes: int = 1, **changes: Any) -> Path:
        """A run that has been made is not made again."""
        folder = self.runner.folder / name
        if not (folder / "summary.json").exists():
            self.runner.run(name, self.words(name, changes), processes)
        return folder


def saved_weights(run: Path, part: str) -> dict[str, Tensor]:
    files = sorted(run.glob(f"{part}/**/model.safetensors"))
    return {f"{index}/{name}": weight for index, file in enumerate(files) for name, weight in load_file(file).items()}


def distance(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    shared = [name for name in one if name in other and one[name].shape == other[name].shape]
    return math.hypot(*((one[name] - other[name]).norm().item() for name in shared))


def difference(copy: Copy, run: Path, tolerance: float = 0.0) -> str | None:
    """Between a run's saved models and those of the first run."""
    base = saved_weights(copy.runner.folder, "model")
    for part in "reward_model", "policy":
        first = saved_weights(copy.train("first"), part)
        apart = distance(first, saved_weights(run, part))
        moved = distance(first, base)
        if not apart <= tolerance * moved:
            return f"the weights in {part}/ are {apart:.2g} apart, where training has moved them by {moved:.2g}"
    return None


def repeats(copy: Copy) -> str | None:
    return difference(copy, copy.train("again"))


def resumes(copy: Copy) -> str | None:
    """One run is stopped again and again, after more steps each time, so that the stops fall into each stage."""
    for steps in range(2, 1000):
        if copy.runner.run("stopped", copy.words("stopped", {}), stop_after=steps):
            break
    return difference(copy, copy.runner.folder / "stopped")


def on_two_processes(copy: Copy) -> str | None:
    return difference(copy, copy.train("two", processes=2), ROUNDING)


def in_micro_batches(copy: Copy) -> str | None:
    return difference(copy, copy.train("micro", micro_batch_size=3), ROUNDING)


def with_evaluations(copy: Copy) -> str | None:
    return difference(copy, copy.train("evaluated", eval_interval=1), ROUNDING)


def starts_at_the_reference(copy: Copy) -> str | None:
    """With one step in the first update, its statistics are from before any learning."""
    first = read_log(copy.train("start", ppo_epochs=1, minibatches=1) / "metrics.jsonl")[0]
    if not abs(first["objective/kl"]) < 1e-4:
        return f"the first KL is {first['objective/kl']:.2g}"
    if not first.get("ppo/policy/approxkl", 0) < 1e-9:
        return f"the first log-ratios are about {math.sqrt(2 * first['ppo/policy/approxkl']):.2g}"
    return None


def learns(copy: Copy) -> str | None:
    summary = read_json(copy.train("longer", **LONGER) / "summary.json")
    accuracy = summary.get("reward_model", {}).get("accuracy", 1)
    if not accuracy > 0.4:
        return f"the reward model picks the best of four samples in {accuracy:.0%} of the held-out labels"
    if "after" in summary and not summary["after"]["judge"] > summary["before"]["judge"] + 0.4:
        return (
            f"a response has {summary['before']['judge']:.2f} vowels before, and {summary['after']['judge']:.2f} after"
        )
    return None


@torch.no_grad()
def saves_what_it_trained(copy: Copy) -> str | None:
    folder = copy.train("longer", **LONGER)
    summary = read_json(folder / "summary.json")
    if (folder / "reward_model/config.json").exists():
        run = load_run(folder)
        accuracy = run.script.evaluate_reward_model(run.settings, run.reward_model, run.labels.held_out)["accuracy"]
        if not math.isclose(accuracy, summary["reward_model"]["accuracy"], abs_tol=1e-6):
            return f"reward_model/ has the accuracy {accuracy:.2f}, not {summary['reward_model']['accuracy']:.2f}"
    if "after" in summary:
        changes: Row = LONGER | {"base_model": folder / "policy", "total_episodes": 1}
        reloaded = read_json(copy.train("reloaded", **changes) / "summary.json")
        # An algorithm that gains at sampling time, as best-of-N does, shows that gain only after its training.
        scores = [reloaded["before"]["judge"], reloaded["after"]["judge"]]
        if summary["after"]["judge"] not in scores:
            return f"policy/ writes {scores[0]:.2f} vowels a response, not {summary['after']['judge']:.2f}"
    return None


@dataclass
class Property:
    claim: str
    test: Callable[[Copy], str | None]
    likely_cause: str
    needs: str = "seed"  # a flag without which it does not apply


PROPERTIES = [
    Property(
        "a repeat gives the same weights",
        repeats,
        "randomness that does not come from rng() or from torch, such as that of `random` or `np.random`",
    ),
    Property(
        "so does a run that is stopped and resumed",
        resumes,
        "state that no checkpoint holds; keep it in run.kept",
    ),
    Property(
        "so do two processes, up to rounding",
        on_two_processes,
        "a mean or a random draw over one process's rows, or a loss that is not divided by the whole minibatch's size",
    ),
    Property(
        "so does another micro-batch size",
        in_micro_batches,
        "a mean or a random draw over one micro-batch; compute it before the loop, over the whole minibatch",
    ),
    Property(
        "so does --eval-interval",
        with_evaluations,
        "state that make_rollout keeps, which the evaluation also calls; move it to shape_rewards",
        needs="eval_interval",
    ),
    Property(
        "before any learning, the KL is 0 and the ratio is 1",
        starts_at_the_reference,
        "log-probabilities at different temperatures or positions, or dropout",
        needs="ppo_epochs",
    ),
    Property(
        "it learns a planted reward",
        learns,
        "a wrong sign, a gradient that is cut off, or a score that does not reach the loss",
    ),
    Property(
        "the saved models give the run's own numbers",
        saves_what_it_trained,
        "a layer, a hook or a forward pass of your own, which a plain transformers model does not have",
    ),
]


def tiny_settings(folder: Path, has_reward: bool, has_labels: bool) -> Row:
    """The flags that put a copy into the check's own world."""
    vowels = f"{planted.__file__}:vowels"
    return {
        "preset": "small",
        "base_model": folder / "model",
        "reference_model": None,
        "queries": folder / "queries.txt",
        "labels": folder / "labels.jsonl" if has_labels else None,
        "reward": vowels if has_reward else None,
        "judge": vowels,
        "labeler": None,
        "query_length": 16,
        "response_length": 6,
        "truncate_after": 2,
        "num_labels": 32,
        "reward_batch_size": 8,
        "reward_lr": 3e-3,
        "normalize_samples": 16,
        "total_episodes": 96,
        "batch_size": 16,
        "lr": 3e-3,
        "kl_coef": 0.02,
        "eval_episodes": 16,
        "eval_interval": None,
        "target_score": None,
        "micro_batch_size": 64,
        "threads": 1,
    }
