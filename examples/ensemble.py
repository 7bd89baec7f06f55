"""Several reward models: their mean or worst case (Coste et al. 2023), or their mean weights (Ramé et al. 2024).

python examples/ensemble.py --seed 1 --members 3 --combine worst
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a clone that has not been installed

import train_policy_sentiment as script


@dataclass
class Args(script.Args):
    """PPO on the settings of train_policy_sentiment.py, with an ensemble as the reward."""

    members: script.Size = 3
    """Reward models to train, all on the same labels."""
    combine: Literal["mean", "worst", "weights"] = "mean"
    """The mean of their scores, the lowest, or one model with the mean of their weights."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""

    def __post_init__(self) -> None:
        if self.initial_labels is not None or self.reward or self.critic_from_reward:
            raise script.UserError("an ensemble rules out --initial-labels, --reward and --critic-from-reward.")


class Ensemble(nn.Module):
    """A module with RewardModel's forward is a scorer. Each member is normalised, so their scores are comparable."""

    def __init__(self, members: list[nn.Module], worst: bool) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.worst = worst

    def forward(self, tokens: Tensor) -> Tensor:
        scores = torch.stack([member(tokens) for member in self.members])  # (members, B)
        return scores.amin(0) if self.worst else scores.mean(0)


def reward_stage(args: Args, inputs: script.Inputs, run: script.Run) -> nn.Module:
    labels = inputs.labels or script.collect_labels(args, inputs, run, inputs.base, range(args.num_labels))
    if args.combine != "weights":  # a seed decides the head and the order of the labels
        seeds = [replace(args, seed=args.seed + 1000 * n) for n in range(args.members)]
        return Ensemble([script.train_reward_model(x, inputs, run, labels) for x in seeds], args.combine == "worst")

    # Weights can be averaged only if they have one start, so these members differ in the order alone.
    orders = [script.rng(args.seed, "member", n).permutation(len(labels.trained)) for n in range(args.members)]
    shuffled = [replace(labels, trained=[labels.trained[row] for row in order]) for order in orders]
    members = [script.train_reward_model(args, inputs, run, each) for each in shuffled]
    for weights in zip(*(member.parameters() for member in members), strict=True):
        if weights[0].requires_grad:
            weights[0].data = torch.stack(weights).mean(0).detach()
    script.normalize(args, inputs.codec, members[0], script.base_samples(args, inputs, "average"), 0, 1)
    return members[0]


def ensemble(args: Args, inputs: script.Inputs, run: script.Run) -> script.Row:
    models = script.make_models(args, inputs, reward_stage(args, inputs, run))
    script.train_policy(args, inputs, run, models)
    return script.save_and_evaluate(args, inputs, run, models)


if __name__ == "__main__":
    script.main(settings=Args, algorithm=ensemble)
