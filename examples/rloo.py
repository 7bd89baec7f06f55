"""RLOO (Ahmadian et al. 2024): each response is judged against the others to the same query, so there is no critic.

python examples/rloo.py --seed 1 --group-size 4
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a clone that has not been installed

import train_policy_sentiment as script


@dataclass
class Args(script.Args):
    """RLOO on the settings of train_policy_sentiment.py. Those of the critic, GAE and whitening do not apply."""

    group_size: Annotated[int, Interval(ge=2)] = 2
    """Responses per query."""
    kl_coef: script.NonNegative = 0.05
    """The weight of the KL penalty, at the start."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""

    def __post_init__(self) -> None:
        if self.group_size > 1 and self.batch_size % self.group_size:
            raise script.UserError(f"--group-size {self.group_size} must divide --batch-size.")


def leave_one_out(returns: Tensor, group_size: int) -> Tensor:
    """(B,) each return less the mean of the others in its group."""
    groups = returns.view(-1, group_size)
    others = (groups.sum(1, keepdim=True) - groups) / (group_size - 1)
    return (groups - others).flatten()


def rloo_step(
    args: Args, models: script.Models, optimizer: Any, rollout: script.Rollout, minibatch: Tensor, lr: float
) -> dict[str, float]:
    episodes = rollout.episodes
    advantages = leave_one_out(rollout.rewards.sum(1), args.group_size)  # of the score less the KL penalty
    totals = script.Totals()
    batches = script.micro_batches(episodes.tokens, args.rows_per_pass, among=minibatch)
    for rows, tokens in script.accumulate(models.learner, batches):
        logprobs, _, _ = models.learner(tokens, args.response_length)
        ratio = (logprobs - rollout.logprobs[rows]).sum(1).exp()  # one for the whole response
        clipped = ratio.clamp(1 - args.cliprange, 1 + args.cliprange)
        loss = torch.max(-advantages[rows] * ratio, -advantages[rows] * clipped).sum() / len(minibatch)
        script.accelerator().backward(loss)
        totals.add({"loss/total": loss, "policy/approxkl": 0.5 * ratio.log().square().sum() / len(minibatch)})
    return {"lr": lr, "grad_norm": script.adam_step(optimizer, lr, args.max_grad_norm)} | totals.over_processes()


def rloo(args: Args, inputs: script.Inputs, run: script.Run) -> script.Row:
    models = script.make_models(args, inputs, inputs.reward or script.reward_stage(args, inputs, run))
    script.train_policy(args, inputs, run, models, rloo_step, args.group_size)
    return script.save_and_evaluate(args, inputs, run, models)


if __name__ == "__main__":
    script.main(settings=Args, algorithm=rloo)
