"""Reward and an independent judge against KL, for two label budgets, with the KL penalty off and on.

python benchmark/overoptimisation.py politeness.jsonl runs/politeness

It shares the judge and the first seed's reward model with ratings.py, if both are given the same folder.
"""

from pathlib import Path

from matplotlib.figure import Figure

from ratings import fit, optimise, split_ratings
from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.commands.run_groups import folder_runs, smoothed

FAR = ["--lr", "1.5e-3", "--eval-episodes", "64"]  # three times the rate in ratings.py, to go too far in a short run


def overoptimisation(source: str, output_dir: Path, /, few: int = 128, episodes: int = 768, flags: str = "") -> None:
    """Train into OUTPUT_DIR, or go on with what is there, and draw OUTPUT_DIR/overoptimisation.png.

    Args:
        few: The small budget of ratings. The large one is all that the judge leaves.
        episodes: Of each PPO run.
        flags: For every run, in quotes: --flags="--threads 1".
    """
    split_ratings(source, output_dir)
    fit(output_dir, "judge", "judge", flags)
    budgets = {"few": ("few-reward", ["--num-labels", str(few)]), "all": ("reward/seed1", [])}
    figure = Figure((9, 3.8), layout="constrained")
    lines = []
    for axes, (budget, (reward, limit)) in zip(figure.subplots(1, 2, sharey=True), budgets.items(), strict=True):
        fitted = fit(output_dir, "reward", reward, flags, *limit)
        for penalty, color, own in ("off", "C3", ["--kl-coef", "0"]), ("on", "C0", []):
            name = f"overoptimisation/{budget}-{penalty}"
            after = optimise(output_dir, reward, name, flags, *FAR, "--total-episodes", str(episodes), *own)["after"]
            lines.append(f"{budget} ratings, penalty {penalty}: " + ", ".join(f"{k} {v:.2f}" for k, v in after.items()))
            (run,) = folder_runs(output_dir / name)
            kl, score, judge = (smoothed(run, f"objective/{x}") for x in ("kl", "score", "judge"))
            axes.plot(kl, score, "--", color=color, label=f"reward, penalty {penalty}")
            axes.plot(kl, judge, color=color, label=f"judge, penalty {penalty}")
        title = f"{few if limit else 'all'} ratings: held-out correlation {fitted['correlation']:.2f}"
        axes.set(title=title, xlabel="KL from the base model (nats)")
    figure.axes[0].set_ylabel("score, in deviations of base-model samples")
    figure.axes[0].legend()
    figure.savefig(output_dir / "overoptimisation.png")
    print("\nHeld out:", *lines, f"Figure: {output_dir / 'overoptimisation.png'}", sep="\n")


if __name__ == "__main__":
    run_tool(overoptimisation)
