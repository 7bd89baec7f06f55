"""Llama 2's reward loss (Touvron et al. 2023): the winner must lead by a margin, larger where the choice was clearer.

python examples/margin.py --labels labels.jsonl

Each label has a number in the column `margin`. Llama 2 used 1, 2/3, 1/3 and 0, from "significantly better" to "unsure".
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a clone that has not been installed

import train_reward_sentiment as script


@dataclass
class Args(script.Args):
    """A reward model with margins, on the settings of train_reward_sentiment.py."""

    margin_column: str = "margin"
    """The column of --labels that holds the margins."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""


def margin_step(args: Args, model: nn.Module, optimizer: Any, batch: list[script.Label], lr: float) -> float:
    """For a pair, the loss is -log sigmoid(r_chosen - r_rejected - margin)."""
    total = 0.0
    for rows, rewards in script.label_rewards(args, model, batch):
        best = rewards.new_tensor([label.target for label in batch])[rows].long()
        margins = rewards.new_tensor([float(label.columns[args.margin_column]) for label in batch])[rows]
        handicapped = rewards - margins[:, None] * F.one_hot(best, rewards.shape[1])
        loss = F.cross_entropy(handicapped, best, reduction="sum") / len(batch)
        script.accelerator().backward(loss)
        total += loss.item()
    script.adam_step(optimizer, lr)
    return sum(script.gather_object([total]))


def margin(args: Args, inputs: script.Inputs, run: script.Run) -> script.Row:
    if inputs.labels is None or inputs.labels.trained[0].kind != "best":
        raise script.UserError("margins need --labels with comparisons.")
    with script.blame(f"every label needs a number in the column {args.margin_column!r}", Exception):
        for label in inputs.labels.trained:
            float(label.columns[args.margin_column])
    script.train_reward_model(args, inputs, run, inputs.labels, step=margin_step)
    return script.reward_summary(run)


if __name__ == "__main__":
    script.main(settings=Args, algorithm=margin)
