"""Is a candidate better than the baseline? docs/reports.md explains the rule."""

import json
import math
from dataclasses import dataclass

import numpy as np

if not __package__:
    import checkout  # noqa: F401

from rlhf_tools.intervals import difference_interval
from rlhf_tools.run_records import Group, Record

MIN_SEEDS = 3
NOT_SETTINGS = {
    *("seed", "output_dir", "run_id", "resume", "threads", "track", "wandb_project", "save_interval", "dry_run"),
    *("sample_interval", "task_id", "paths", "code", "code_changes"),
}


@dataclass
class Verdict:
    word: str  # better, worse or inconclusive
    reason: str


def setting_values(runs: list[Record]) -> dict[str, list[str]]:
    """A run that lacks a setting, as an older one may, says nothing about it unless another run has switched it on."""
    values = {}
    for name in sorted({name for run in runs for name in run.settings} - NOT_SETTINGS):
        given = [run.settings[name] for run in runs if name in run.settings]
        lacking = [None for run in runs if run.settings and name not in run.settings]
        is_on = any(given) and (name != "lora_alpha" or any(run.settings.get("lora_rank") for run in runs))
        values[name] = sorted(set(map(json.dumps, given + lacking * is_on)))
    return values


def common_scale(runs: list[Record]) -> str | None:
    """The metric that means the same in every run. Reward models that were trained apart have no common scale."""
    for setting, metric in ("judge", "objective/judge"), ("reward", "objective/score"):
        scorers = {run.settings.get(setting) for run in runs}
        if len(scorers) == 1 and None not in scorers and all(metric in run.updates[0] for run in runs):
            return metric
    return None


def smoothed(run: Record, metric: str, episodes: float) -> np.ndarray:
    """The first update, then moving means over a fifth of the run, as far as `episodes`."""
    values = [row[metric] for row in run.updates if row["elapsed/episodes"] <= episodes] or [run.updates[0][metric]]
    window = max(1, len(values) // 5)
    return np.array([values[0], *np.convolve(values, np.ones(window) / window, "valid")])


def within_budget(values: np.ndarray, kls: np.ndarray, budget: float) -> float:
    """The final value, less what KL beyond the budget has bought.

    Mixing the final policy with an earlier one reaches any point on the line between them at no more KL. So the run
    is credited with the better of two such lines at the budget: from its start, and from its last point in budget.
    """
    inside = np.flatnonzero(kls <= budget)
    if kls[-1] <= budget or not len(inside):
        return float(values[-1]) if len(inside) else math.nan
    mixtures = [np.interp(budget, kls[[point, -1]], values[[point, -1]]) for point in inside[[0, -1]]]
    return float(min(values[-1], max(mixtures)))


def judge(baseline: Group, candidate: Group) -> Verdict:
    groups = [[run for run in group.finished if run.updates] for group in (baseline, candidate)]
    runs, seeds = groups[0] + groups[1], [len({run.settings.get("seed") for run in group}) for group in groups]
    if min(seeds) < MIN_SEEDS:
        return Verdict(
            "inconclusive", f"too few seeds of finished PPO runs: {seeds[0]} and {seeds[1]}, of {MIN_SEEDS} needed"
        )
    if seeds != list(map(len, groups)):
        return Verdict("inconclusive", "a group has a seed twice; give each combination of settings its own group")
    if len({run.settings.get("task") for run in runs}) > 1:
        return Verdict("inconclusive", "the runs are of different tasks")
    if (metric := common_scale(runs)) is None:
        return Verdict(
            "inconclusive", "scores of different reward models have no common scale; give all runs one --judge"
        )
    episodes = min(run.updates[-1]["elapsed/episodes"] for run in runs)
    curves = [[(smoothed(run, metric, episodes), smoothed(run, "objective/kl", episodes)) for run in g] for g in groups]
    budget = max(0.0, float(np.mean([kls[-1] for _, kls in curves[0]])))
    difference, margin = difference_interval(*([within_budget(*curve, budget) for curve in group] for group in curves))
    if math.isnan(difference):
        return Verdict("inconclusive", f"a run has no finite {metric} within the baseline's KL of {budget:.1f}")
    low, high = difference - margin, difference + margin
    reason = (
        f"{metric} differs by {difference:+.2f} (95% interval {low:+.2f} to {high:+.2f}) "
        f"after {episodes:g} episodes, within the baseline's KL of {budget:.1f}"
    )
    if low > 0 and len(candidate.finished) < len(candidate.runs):
        return Verdict("inconclusive", reason + ", but only among the runs that finished")
    return Verdict("better" if low > 0 else "worse" if high < 0 else "inconclusive", reason)


def code_hashes(run: Record) -> frozenset[str]:
    return frozenset(entry["sha256"] for entry in run.settings.get("code", {}).values())


def caveats(groups: list[Group]) -> list[str]:
    notes = []
    for group in groups:
        notes += [
            f"{run.name} crashed or is still running, after {len(run.updates)} updates. It is left out."
            for run in group.runs
            if not run.finished
        ]
        if mixed := [name for name, values in setting_values(group.finished).items() if len(values) > 1]:
            notes.append(f"The runs of {group.name} differ among themselves in {', '.join(mixed)}.")
        if len({code_hashes(run) for run in group.finished}) > 1:
            notes.append(f"The runs of {group.name} differ among themselves in their code.")
        notes += [
            f"The code of {run.name} changed on the way." for run in group.finished if run.settings.get("code_changes")
        ]
    runs = [run for group in groups for run in group.finished if run.updates]
    if len(lengths := {run.updates[-1]["elapsed/episodes"] for run in runs}) > 1:
        notes.append(
            f"Runs have unequal lengths, {min(lengths)} to {max(lengths)} episodes. A verdict uses the shorter."
        )
    if len({run.settings.get("reward") or run.name for run in runs}) > 1:
        notes.append("The runs have different reward models, so their objective/score values are not on one scale.")
    return notes
