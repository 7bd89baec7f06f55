"""The paper's Figure 3 at CPU scale: the judge's reward against KL, for the optimal policy and for three RL runs.

python benchmark/frontier.py runs/frontier
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from checkout import UserError, run_tool, split_flags
from matplotlib.figure import Figure
from scipy.special import log_softmax

import train_policy_sentiment as script
from rlhf_tools.run_records import folder_runs
from rlhf_tools.verdict import smoothed

RUN = "--preset small --num-labels 448 --total-episodes 896 --lr 5e-4 --kl-coef 0.15 --eval-episodes 256"
READ_AT = (1, 2, 3, 6)  # the KLs in the printed table


def optimal_policy(rewards: np.ndarray, beta: float) -> tuple[float, float]:
    """The KL and mean reward of reference * exp(reward / beta), from (queries, samples) rewards of the reference.

    The estimated KL cannot exceed log(samples), and is too low well before that.
    """
    log_weights = log_softmax(rewards / beta, axis=1)
    weights = np.exp(log_weights)
    kl = (weights * log_weights).sum(1) + math.log(rewards.shape[1])
    return float(kl.mean()), float((weights * rewards).sum(1).mean())


@torch.no_grad()
def reference_rewards(args: script.Args, queries: int, samples: int) -> list[list[float]]:
    inputs, rewards = script.load_inputs(args), []
    script.split_queries(args, inputs)
    assert inputs.judge is not None
    for index, query in enumerate(script.progress(inputs.queries[:queries], "Sampling the reference")):
        draws = script.draw(args.seed, f"optimal {index}", range(samples), [query], args.response_length)
        episodes = script.sample(args, inputs.codec, inputs.base, *draws)
        responses, _ = script.truncate(episodes.responses, inputs.codec.truncate, args.truncate_after)
        rewards.append(script.score(args, inputs.codec, inputs.judge, episodes, responses).tolist())
    return rewards


def frontier(
    output_dir: Path, /, budgets: tuple[int, ...] = (112, 448), queries: int = 24, samples: int = 128, flags: str = ""
) -> None:
    """Train into OUTPUT_DIR, or go on with what is there, and draw OUTPUT_DIR/frontier.png.

    Args:
        budgets: Numbers of labels for the reward models.
        queries: Queries on which the optimal policy is estimated.
        samples: Reference samples for each of them.
        flags: For train_policy_sentiment.py, in quotes: --flags="--seed 2".
    """
    common = [*RUN.split(), *split_flags("--flags", flags)]
    args = script.parse_args(common)
    script.check_args(args)
    script.set_up_process(args)
    if not budgets or min(queries, *budgets) < 1 or samples < 4 or args.judge is None:
        raise UserError("--queries and --budgets must be at least 1, --samples at least 4, and there must be a judge.")
    free = script.FREE_ON_RESUME.split()
    settings = {k: v for k, v in vars(args).items() if k not in free} | {"reference": [queries, samples]}
    path = output_dir / "reference.json"
    with script.blame(f"cannot read {path}"):
        saved = json.loads(path.read_text()) if path.exists() else {}
    if saved.get("settings") != settings:
        script.check_folder(replace(args, resume=True), output_dir / f"{budgets[0]}-labels", {"num_labels": budgets[0]})
        output_dir.mkdir(parents=True, exist_ok=True)
        saved = {"settings": settings, "rewards": reference_rewards(args, queries, samples)}
        script.write_json(path, saved)
    rewards = np.array(saved["rewards"])
    # A reward model's scores have deviation 1. This gives the judge's own scores the same trade-off with KL.
    direct = [
        "--reward",
        str(args.judge),
        "--judge",
        str(args.judge),
        "--kl-coef",
        f"{args.kl_coef * rewards.std():.3g}",
    ]
    runs = {"direct": direct} | {f"{count}-labels": ["--num-labels", str(count)] for count in budgets}
    optimal = np.array([optimal_policy(rewards, beta) for beta in rewards.std() * np.logspace(2, -3, 100)])
    curves = {"optimal": optimal[optimal[:, 0] < math.log(rewards.shape[1]) - 1].T}
    for name, own in runs.items():
        script.main([*common, *own, "--output-dir", str(output_dir / name), "--resume"])
        (run,) = folder_runs(output_dir / name)
        curves[name] = np.array([smoothed(run, metric, math.inf) for metric in ("objective/kl", "objective/judge")])

    figure = Figure((6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="KL from the reference (nats)", ylabel="the judge's reward")
    print(f"\n{'reward at KL':14}" + "".join(f"{kl:7}" for kl in READ_AT))
    for name, (kls, values) in curves.items():
        axes.plot(kls, values, "k--" if name == "optimal" else "-", label=name)
        read = np.interp(READ_AT, np.maximum.accumulate(kls), values, right=math.nan)
        print(f"{name:14}" + "".join(f"{value:7.2f}" for value in read))
    axes.legend()
    figure.savefig(output_dir / "frontier.png")
    print(f"Figure: {output_dir / 'frontier.png'}")


if __name__ == "__main__":
    run_tool(frontier)
