"""Whether two groups of runs were measured alike, and what else a reader of their comparison should know."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any

from rlhf_tools.commands.intervals import difference_interval
from rlhf_tools.commands.report.run_groups import Group, Record

MIN_SEEDS = 3
OF_THE_DATA = ("task", "held_out_fraction", "max_queries", "query_length", "response_length", "chat", "stop_at_eos")
OF_THE_SAMPLES = ("temperature", "query_prefix", "query_suffix", "start_text", "end_text", "truncate_text")
NOT_SETTINGS = {
    *("seed", "output_dir", "run_id", "resume", "threads", "track", "wandb_project", "save_interval", "dry_run"),
    *("sample_interval", "task_id", "paths", "code", "code_changes", "open_settings", "share_code", "scorers"),
    *("digests", "format_version", "data_version"),
}


def setting_values(runs: list[Record]) -> dict[str, list[str]]:
    """A run that lacks a setting, as an older one may, says nothing about it."""
    values: dict[str, set[str]] = {}
    for run in runs:
        for name in run.settings.keys() - NOT_SETTINGS:
            values.setdefault(name, set()).add(json.dumps(run.settings[name]))
    return {name: sorted(values[name]) for name in sorted(values)}


def scorers_of(runs: list[Record], role: str) -> set[Any]:
    """By their content, where every run has recorded that. Otherwise by name."""
    digests = {run.settings.get("scorers", {}).get(role) for run in runs}
    return {run.settings.get(role) for run in runs} if None in digests else digests


def measure_of(runs: list[Record]) -> str | None:
    """The held-out result that means the same in every run. Reward models that were trained apart have none."""
    for role, name in ("judge", "judge"), ("reward", "raw_score"):
        if len(scorers_of(runs, role)) == 1 and all(name in run.held_out for run in runs):
            return name
    return None


def untrained_scores_differ(baseline: list[Record], candidate: list[Record], measure: str) -> bool:
    """With one seed, the samples are the same but for rounding, which on another machine flips a few tokens."""
    theirs = {run.settings.get("seed"): run.before[measure] for run in baseline}
    ours = {run.settings.get("seed"): run.before[measure] for run in candidate}
    noise = max(theirs.values()) - min(theirs.values())
    are_paired = len({run.settings.get("eval_episodes") for run in baseline + candidate}) == 1
    if are_paired and theirs.keys() == ours.keys():
        return any(abs(theirs[seed] - ours[seed]) > 0.5 * noise + 1e-4 for seed in theirs)
    difference, margin = difference_interval(list(theirs.values()), list(ours.values()), 0.999)
    return abs(difference) > margin + 1e-4


def either(values: Iterable[str]) -> str:
    return " or ".join(sorted(set(values)))


def sides(subject: str, theirs: Iterable[str], ours: Iterable[str]) -> str:
    return f"{subject}: {either(theirs)} in the baseline, {either(ours)} in the candidate"


def by_side(subject: str, baseline: list[Record], candidate: list[Record], describe: Callable[[Record], str]) -> str:
    return sides(subject, map(describe, baseline), map(describe, candidate))


def flags_of(run: Record, names: tuple[str, ...]) -> str:
    return " and ".join(f"--{name} {run.settings.get(name)}" for name in names)


def content_of(run: Record, source: str) -> str | None:
    return run.settings.get("digests", {}).get(source) if run.settings.get(source) else None


def source_of(run: Record, name: str) -> str:
    return f"{run.settings.get(name)} ({content_of(run, name)})"


def differing_data(baseline: list[Record], candidate: list[Record], names: tuple[str, ...]) -> list[str]:
    theirs = setting_values(baseline)
    ours = setting_values(candidate)
    reasons = []
    for name in names:
        if name in theirs and name in ours and len({*theirs[name], *ours[name]}) > 1:
            reasons.append(sides(f"--{name.replace('_', '-')} differs", theirs[name], ours[name]))
    for name in "queries", "labels":
        contents = {content_of(run, name) for run in baseline + candidate}
        if name == "labels":
            contents.discard(None)  # a policy is measured on its queries, wherever its labels came from
        if len(contents) > 1:
            reasons.append(
                by_side(f"the content of --{name} differs", baseline, candidate, partial(source_of, name=name))
            )
    return reasons


def why_policies_differ(baseline: list[Record], candidate: list[Record]) -> list[str]:
    reasons = differing_data(baseline, candidate, OF_THE_DATA + OF_THE_SAMPLES)
    lacking = [run.name for run in baseline + candidate if not (run.held_out and run.before)]
    if lacking:
        return [*reasons, f"{lacking[0]} has no held-out results"]
    measure = measure_of(baseline + candidate)
    if measure is None:
        subject = "the runs have no scorer in common, by its weights or its code"
        reasons.append(by_side(subject, baseline, candidate, partial(flags_of, names=("judge", "reward"))))
    elif untrained_scores_differ(baseline, candidate, measure):
        theirs = fmean(run.before[measure] for run in baseline)
        ours = fmean(run.before[measure] for run in candidate)
        subject = "the untrained models score differently on held-out queries"
        reasons.append(sides(subject, [f"{theirs:.2f}"], [f"{ours:.2f}"]))
    return reasons


def why_reward_models_differ(baseline: list[Record], candidate: list[Record]) -> list[str]:
    runs = baseline + candidate
    if any(run.settings.get("labels") for run in runs):
        reasons = differing_data(baseline, candidate, ("held_out_fraction",))
        if not all(run.settings.get("labels") for run in runs):
            subject = "the runs have different --labels"
            reasons.append(by_side(subject, baseline, candidate, partial(flags_of, names=("labels",))))
    else:
        reasons = differing_data(baseline, candidate, OF_THE_DATA + OF_THE_SAMPLES)
        if len(scorers_of(runs, "judge")) > 1 or len(scorers_of(runs, "labeler")) > 1:
            subject = "the labels come from different judges or labelers"
            reasons.append(by_side(subject, baseline, candidate, partial(flags_of, names=("judge", "labeler"))))
    lacking = [run.name for run in runs if not run.reward_model]
    if lacking:
        reasons.append(f"{lacking[0]} has no held-out labels")
    return reasons


def release_of(run: Record) -> str:
    version = run.settings.get("data_version")
    if version is None:
        return "0.5 or later"
    return "0.4" if version == 4 else "0.1 to 0.3"


def trained_in(run: Record) -> str:
    return "a policy" if run.updates else "only a reward model"


def why_not_comparable(baseline: list[Record], candidate: list[Record]) -> list[str]:
    """Every reason. None, if they are comparable."""
    if not baseline:
        return ["no run of the baseline has finished"]
    reasons = []
    if len({release_of(run) for run in baseline + candidate}) > 1:
        subject = "the releases draw or hold out other queries, so run the older side again"
        reasons.append(by_side(subject, baseline, candidate, release_of))
    if len({trained_in(run) for run in baseline + candidate}) > 1:
        reasons.append(by_side("the runs train different things", baseline, candidate, trained_in))
    elif baseline[0].updates:
        reasons += why_policies_differ(baseline, candidate)
    else:
        reasons += why_reward_models_differ(baseline, candidate)
    return reasons


def why_too_few(baseline: list[Record], candidate: list[Record]) -> str:
    seeds = [len({run.settings.get("seed") for run in group}) for group in (baseline, candidate)]
    if min(seeds) < MIN_SEEDS:
        return f"too few seeds: {seeds[0]} and {seeds[1]}, of {MIN_SEEDS} needed"
    if seeds != [len(baseline), len(candidate)]:
        return "a group has a seed twice; give each combination of settings its own group"
    return ""


def caveats(group: Group) -> list[str]:
    notes = []
    for run in group.runs:
        if not run.finished:
            notes.append(f"{run.name} crashed or is still running, after {len(run.updates)} updates. It is left out.")
        elif run.settings.get("code_changes"):
            notes.append(f"The code of {run.name} changed on the way.")
    mixed = [name for name, values in setting_values(group.finished).items() if len(values) > 1]
    if len({frozenset(run.code_hashes.items()) for run in group.finished}) > 1:
        mixed.append("their code")
    if mixed:
        notes.append(f"The runs of {group.name} differ among themselves in {', '.join(mixed)}.")
    return notes
