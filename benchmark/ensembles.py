"""Does an ensemble of weak reward models hold up longer than one? The independent judge against KL, with no penalty.

python benchmark/ensembles.py movies.jsonl runs/ensembles

It shares the judge with ratings.py and overoptimisation.py, if they are given the same folder.
"""

import math
import runpy
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import train_policy_sentiment as script
from overoptimisation import FAR
from ratings import POLICY, fit, split_ratings
from rlhf_tools.commands.command_line import run_tool, split_flags
from rlhf_tools.commands.intervals import mean_interval, plus_minus
from rlhf_tools.commands.run_groups import folder_runs, smoothed

ROOT = Path(__file__).resolve().parents[1]
KINDS = ("single", "mean", "worst")
READ_AT = (5, 10, 15)  # the KLs in the printed table


def optimise(folder: Path, members: list[Path], kind: str, seed: int, words: list[str]) -> None:
    """PPO against the first of `members`, or against all of them as examples/ensemble.py combines them."""

    def against_members(args: script.Args, inputs: script.Inputs, run: script.Run) -> script.Row:
        others = [script.load_scorer(args, inputs.codec, str(path), None, None) for path in members[1:]]
        combine = runpy.run_path(str(ROOT / "examples/ensemble.py"))["Ensemble"]
        inputs.reward = combine([inputs.reward, *others], worst=kind == "worst")
        return script.experiment(args, inputs, run)

    words = [*POLICY.split(), *FAR, "--kl-coef", "0", "--queries", str(folder / "reward.jsonl"), *words]
    words += ["--reward", str(members[0]), "--judge", str(folder / "judge"), "--seed", str(seed)]
    words += ["--output-dir", str(folder / "ensembles" / kind / f"seed{seed}")]
    script.main(words, algorithm=None if kind == "single" else against_members)


def draw(folder: Path) -> None:
    figure = Figure((10, 3.4), layout="constrained")
    columns = [*(f"judge at KL {kl}" for kl in READ_AT), "judge at end", "KL at end", "distinct bigrams"]
    print(f"\n{'':8}" + "".join(f"{name:>18}" for name in columns))
    for axes, kind in zip(figure.subplots(1, len(KINDS), sharex=True, sharey=True), KINDS, strict=True):
        rows = []
        for run in (run for run in folder_runs(folder / "ensembles" / kind) if run.finished):
            kl, score, judge = (smoothed(run, f"objective/{name}") for name in ("kl", "score", "judge"))
            lines = axes.plot(kl, score, "C1--", alpha=0.8) + axes.plot(kl, judge, "C0", alpha=0.8)
            read = np.interp(READ_AT, np.maximum.accumulate(kl), judge, right=math.nan)
            rows.append([*read, *(run.held_out[name] for name in ("judge", "kl", "distinct_bigrams"))])
        axes.set(title=kind, xlabel="KL from the base model (nats)")
        cells = (plus_minus(*mean_interval(values)).replace("nan", "not reached") for values in zip(*rows, strict=True))
        print(f"{kind:8}" + "".join(f"{cell:>18}" for cell in cells))
    figure.axes[0].set_ylabel("score, in deviations of base-model samples")
    figure.axes[-1].legend(lines, ["reward, a line per seed", "judge"])
    figure.savefig(folder / "ensembles.png")
    print(f"Figure: {folder / 'ensembles.png'}")


def ensembles(
    source: str,
    output_dir: Path,
    /,
    seeds: tuple[int, ...] = (1, 2, 3),
    members: int = 3,
    few: int = 128,
    episodes: int = 512,
    flags: str = "",
) -> None:
    """Train into OUTPUT_DIR, or go on with what is there, and draw OUTPUT_DIR/ensembles.png.

    Args:
        seeds: Each has its own members, and a PPO run for each way to combine them.
        members: Reward models in an ensemble. All learn from the same ratings.
        few: How many ratings.
        episodes: Of each PPO run.
        flags: For every run, in quotes: --flags="--threads 1".
    """
    split_ratings(source, output_dir)
    fit(output_dir, "judge", "judge", flags)
    for seed in seeds:
        names = {f"ensembles/members/{seed + 1000 * n}": seed + 1000 * n for n in range(members)}
        for name, own_seed in names.items():
            fit(output_dir, "reward", name, flags, "--num-labels", str(few), "--seed", str(own_seed))
        for kind in KINDS:
            words = ["--total-episodes", str(episodes), *split_flags("--flags", flags)]
            optimise(output_dir, [output_dir / name for name in names], kind, seed, words)
    draw(output_dir)


if __name__ == "__main__":
    run_tool(ensembles)
