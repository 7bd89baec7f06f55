"""Is a candidate better than the baseline? docs/reports.md explains the rule."""

import json
import math
from dataclasses import dataclass

import numpy as np

from rlhf_tools.intervals import difference_interval
from rlhf_tools.run_records import Group, Record

MIN_SEEDS = 3
NOT_SETTINGS = {
    *("seed", "output_dir", "run_id", "resume", "threads", "track", "wandb_project", "save_interval", "dry_run"),
    *("sample_interval", "task_id", "paths", "code", "code_changes", "inherited", "stage"),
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


def has_other_reference(run: Record) -> bool:
    """Whether the KL that it logged is from something else than the model that it started with."""
    return "kl_initial" in run.held_out and not abs(run.held_out["kl_initial"] - run.held_out.get("kl", 0)) < 1e-2


def against_kl(run: Record, metric: str, episodes: float) -> tuple[np.ndarray, np.ndarray]:
    """The metric and the KL from the initial model. With another reference, that KL is known only at both ends."""
    values = smoothed(run, metric, episodes)
    if has_other_reference(run):
        return values[[0, -1]], np.array([0.0, run.held_out["kl_initial"]])
    return values, smoothed(run, "objective/kl", episodes)


def objection(groups: list[list[Record]], kind: str) -> str:
    """Why these runs cannot be compared, or nothing."""
    seeds = [len({run.settings.get("seed") for run in group}) for group in groups]
    if min(seeds) < MIN_SEEDS:
        return f"too few seeds of finished {kind}: {seeds[0]} and {seeds[1]}, of {MIN_SEEDS} needed"
    if seeds != list(map(len, groups)):
        return "a group has a seed twice; give each combination of settings its own group"
    return "the runs are of different tasks" if len({x.settings.get("task") for g in groups for x in g}) > 1 else ""


def by_interval(candidate: Group, name: str, values: list[list[float]], how: str) -> Verdict:
    difference, margin = difference_interval(*values)
    low, high = difference - margin, difference + margin
    reason = f"{name} differs by {difference:+.2f} (95% interval {low:+.2f} to {high:+.2f}) {how}"
    if low > 0 and len(candidate.finished) < len(candidate.runs):
        return Verdict("inconclusive", reason + ", but only among the runs that finished")
    return Verdict("better" if low > 0 else "worse" if high < 0 else "inconclusive", reason)


def judge_reward_models(baseline: Group, candidate: Group) -> Verdict:
    groups = [[run for run in group.finished if run.reward_model] for group in (baseline, candidate)]
    runs = groups[0] + groups[1]
    if reason := objection(groups, "runs with held-out labels"):
        return Verdict("inconclusive", reason)
    name = next((x for x in ("accuracy", "correlation") if all(x in run.reward_model for run in runs)), None)
    if name is None or len({run.reward_model.get("chance") for run in runs}) > 1:
        return Verdict("inconclusive", "the runs have different kinds of labels")
    return by_interval(candidate, name, [[run.reward_model[name] for run in g] for g in groups], "on held-out labels")


def judge(baseline: Group, candidate: Group) -> Verdict:
    groups = [[run for run in group.finished if run.updates] for group in (baseline, candidate)]
    runs = groups[0] + groups[1]
    if not all(groups) and all(group.finished for group in (baseline, candidate)):
        return judge_reward_models(baseline, candidate)
    if reason := objection(groups, "PPO runs"):
        return Verdict("inconclusive", reason)
    if (metric := common_scale(runs)) is None:
        reason = "scores of different reward models have no common scale; give all runs one --judge"
        return Verdict("inconclusive", reason)
    episodes = min(run.updates[-1]["elapsed/episodes"] for run in runs)
    curves = [[against_kl(run, metric, episodes) for run in group] for group in groups]
    budget = max(0.0, float(np.mean([kls[-1] for _, kls in curves[0]])))
    values = [[within_budget(*curve, budget) for curve in group] for group in curves]
    if not np.isfinite(values[0] + values[1]).all():
        return Verdict("inconclusive", f"a run has no finite {metric} within the baseline's KL of {budget:.1f}")
    how = f"after {episodes:g} episodes, within the baseline's KL of {budget:.1f}"
    if any(map(has_other_reference, runs)):
        how += f" from the initial model; the candidate's is {np.mean([kls[-1] for _, kls in curves[1]]):.1f}"
    return by_interval(candidate, metric, values, how)


def code_hashes(run: Record) -> frozenset[str]:
    """Of its own files. Which extras a run loads depends on how it was started."""
    code = run.settings.get("code", {})
    return frozenset(entry["sha256"] for role, entry in code.items() if not role.startswith("rlhf_tools."))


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
        if any(map(has_other_reference, group.finished)):
            notes.append(f"objective/kl of {group.name} is not from the initial model. A verdict uses kl_initial.")
    tested = [run.settings for group in groups for run in group.finished if run.reward_model and not run.updates]
    if len({(x.get("labels_digest"), x.get("held_out_fraction"), x.get("judge")) for x in tested}) > 1:
        notes.append("The reward models are not tested on the same labels.")
    runs = [run for group in groups for run in group.finished if run.updates]
    if len(lengths := {run.updates[-1]["elapsed/episodes"] for run in runs}) > 1:
        notes.append(
            f"Runs have unequal lengths, {min(lengths)} to {max(lengths)} episodes. A verdict uses the shorter."
        )
    if len({run.settings.get("reward") or run.name for run in runs}) > 1:
        notes.append("The runs have different reward models, so their objective/score values are not on one scale.")
    return notes
