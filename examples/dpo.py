"""DPO (Rafailov et al. 2023): learn from the labels themselves, with no reward model and no sampling.

python examples/dpo.py --seed 1 --beta 0.1

An update is one step on --batch-size pairs; a best-of-four label gives three. A batch is sampled too, but only for the
curves, so that reports can compare the run with PPO's. Its score is that of --reward or the judge, else 0.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a clone that has not been installed

import train_policy_sentiment as script

Pair = tuple[script.Query, script.Tokens, script.Tokens]  # query, chosen, rejected


@dataclass
class Args(script.Args):
    """DPO on the settings of train_policy_sentiment.py. Those of the reward model and PPO's loss do not apply."""

    beta: script.Positive = 0.1
    """The weight of the KL in the objective whose optimum DPO fits."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""

    def __post_init__(self) -> None:
        if self.initial_labels is not None or self.critic_from_reward:
            raise script.UserError(
                "DPO has no reward model, which rules out --initial-labels and --critic-from-reward."
            )


def as_pairs(label: script.Label) -> list[Pair]:
    if label.kind == "score":
        raise script.UserError("DPO needs comparisons, and --labels holds ratings.")
    if label.kind == "difference" and label.target == 0:
        return []
    best = label.responses[int(label.target) if label.kind == "best" else label.target > 0]
    return [(label.query, best, other) for other in label.responses if other != best]


def dpo_step(
    args: Args, codec: script.Codec, models: script.Models, optimizer: Any, pairs: list[Pair], lr: float
) -> dict[str, float]:
    prompts = script.pad([[*codec.prefix, *query.tokens, *codec.suffix] for query, _, _ in pairs], left=True)
    responses = script.pad([response for _, *both in pairs for response in both]).unflatten(0, (-1, 2))  # (B, 2, R)
    length = responses.shape[2]
    totals = script.Totals()
    batches = script.micro_batches(prompts, max(1, args.rows_per_pass // 2))
    for rows, part in script.accumulate(models.learner, batches):
        tokens = torch.cat([part.repeat_interleave(2, 0), responses[rows].flatten(0, 1)], 1)
        logprobs, _, _ = models.learner(tokens, length)
        with torch.no_grad():
            ref_logprobs, _, _ = models.reference(tokens, length)
        chosen, rejected = (logprobs - ref_logprobs).sum(1).view(-1, 2).T  # the log-ratio of each response
        loss = -F.logsigmoid(args.beta * (chosen - rejected)).sum() / len(pairs)
        script.accelerator().backward(loss)
        totals.add({"loss/total": loss, "accuracy": (chosen > rejected).sum() / len(pairs)})
    return {"lr": lr, "grad_norm": script.adam_step(optimizer, lr, args.max_grad_norm)} | totals.over_processes()


def dpo(args: Args, inputs: script.Inputs, run: script.Run) -> script.Row:
    if not (inputs.labels or inputs.labeler or inputs.judge):
        raise script.UserError("DPO learns from labels. Give --labels, --labeler or --judge.")
    labels = inputs.labels or script.collect_labels(args, inputs, run, inputs.base, range(args.num_labels))
    run.state["rounds"][-1]["labels"] = labels.counts()
    pairs = [pair for label in labels.trained for pair in as_pairs(label)]
    if not pairs:
        raise script.UserError("no label prefers one response to another.")
    order = script.rng(args.seed, "pairs").permutation(len(pairs))

    scorer = inputs.reward or inputs.judge or (lambda queries, responses: [0.0] * len(responses))
    models = script.make_models(args, inputs, scorer)
    training = script.start_training(args, inputs, run, models)
    for update in training.remaining():
        if args.eval_interval and update % args.eval_interval == 0:
            training.evaluate()
        training.start_update()
        rollout = models.respond(args, inputs.codec, *script.draw_batch(args, inputs.queries, update))
        batch = [pairs[order[(update * args.batch_size + row) % len(pairs)]] for row in range(args.batch_size)]
        lr = args.lr * (1 - update / args.updates)
        training.log(rollout, [dpo_step(args, inputs.codec, models, training.optimizer, batch, lr)])
        training.checkpoint()
    return script.save_and_evaluate(args, inputs, run, models)


if __name__ == "__main__":
    script.main(settings=Args, algorithm=dpo)
