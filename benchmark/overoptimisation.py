"""Reward and an independent judge against KL, for two label budgets, with the KL penalty off and on.

python benchmark/overoptimisation.py movies.jsonl runs/paper/ratings

In the folder `ratings` of paper.py, it takes over the judge and the first seed's reward models.
"""

from pathlib import Path

from matplotlib.figure import Figure

from ratings import SMALL_REWARD, fit, optimise, split_ratings
from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.commands.run_groups import folder_runs, smoothed

FAR = ["--lr", "1.5e-3", "--eval-episodes", "64"]  # three times the rate in ratings.py, to go too far in a short run


def overoptimisation(
    source: str, output_dir: Path, /, few: int = 64, many: int = 1024, episodes: int = 640, flags: str = ""
) -> None:
    """Train into OUTPUT_DIR, or go on with what is there, and draw OUTPUT_DIR/overoptimisation.png.

    Args:
        few: The small budget of ratings.
        many: The large one.
        episodes: Of each PPO run.
        flags: For every run, in quotes: --flags="--threads 1".
    """
    split_ratings(source, output_dir)
    fit(output_dir, "judge", "judge", flags)
    figure = Figure((9, 3.8), layout="constrained")
    lines = []
    for axes, count in zip(figure.subplots(1, 2, sharey=True), (few, many), strict=True):
        reward = f"{count}/reward/seed1"
        fitted = fit(output_dir, "reward", reward, f"{SMALL_REWARD} {flags}", "--num-labels", str(count))
        for penalty, color, own in ("off", "C3", ["--kl-coef", "0"]), ("on", "C0", []):
            name = f"overoptimisation/{count}-{penalty}"
            after = optimise(output_dir, reward, name, flags, *FAR, "--total-episodes", str(episodes), *own)["after"]
            lines.append(f"{count} ratings, penalty {penalty}: " + ", ".join(f"{k} {v:.2f}" for k, v in after.items()))
            (run,) = folder_runs(output_dir / name)
            kl, score, judge = (smoothed(run, f"objective/{x}") for x in ("kl", "score", "judge"))
            axes.plot(kl, score, "--", color=color, label=f"reward, penalty {penalty}")
            axes.plot(kl, judge, color=color, label=f"judge, penalty {penalty}")
        title = f"{count} ratings: held-out correlation {fitted['correlation']:.2f}"
        axes.set(title=title, xlabel="KL from the base model (nats)")
    figure.axes[0].set_ylabel("score, in deviations of base-model samples")
    figure.axes[0].legend()
    figure.savefig(output_dir / "overoptimisation.png")
    print("\nHeld out:", *lines, f"Figure: {output_dir / 'overoptimisation.png'}", sep="\n")


if __name__ == "__main__":
    run_tool(overoptimisation)
