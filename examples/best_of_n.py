"""Best-of-N: train no policy. Sample N responses from the base model, and keep the one with the top score.

python examples/best_of_n.py --seed 1 --samples 16

N grows from 1 to --samples over the updates, which traces score against KL. The KL that is logged is its upper bound,
log N - (N - 1) / N. policy/ is the base model.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a clone that has not been installed

import train_policy_sentiment as script


@dataclass
class Args(script.Args):
    """Best-of-N on the settings of train_policy_sentiment.py. Those of PPO's loss do not apply."""

    samples: script.Size = 16
    """N, in the last update and in the evaluation."""
    total_episodes: script.Count = 160
    """Responses to keep, over all updates."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""


@dataclass
class BestOfN(script.Models):
    n: int = 1
    base: Any = None  # the evaluation passes it as the policy for "before", which takes one sample

    def respond(
        self, args: script.Args, codec: script.Codec, queries: Sequence[script.Query], uniforms: Tensor
    ) -> script.Rollout:
        n = 1 if self.policy is self.base else self.n
        if n > 1:  # a response is decided by its random numbers, so find the best of those
            shifts = torch.from_numpy(script.rng(args.seed, "best of n").random((n, *uniforms.shape))).to(uniforms)
            candidates = 1 - (uniforms + shifts) % 1  # (N, B, R, 2)
            unjudged = replace(self, judge=None, n=1)
            scores = torch.stack([unjudged.respond(args, codec, queries, draws).scores for draws in candidates])
            uniforms = candidates[scores.argmax(0), range(len(queries))]
        rollout = super().respond(args, codec, queries, uniforms)
        rollout.ref_logprobs[:, 0] -= math.log(n) - (n - 1) / n
        return rollout


def best_of_n(args: Args, inputs: script.Inputs, run: script.Run) -> script.Row:
    plain = script.make_models(args, inputs, inputs.reward or script.reward_stage(args, inputs, run))
    models = BestOfN(**vars(plain), n=args.samples, base=inputs.base)
    training = script.start_training(args, inputs, run, models)
    for update in training.remaining():
        if args.eval_interval and update % args.eval_interval == 0:
            training.evaluate()
        metrics = script.retrain_if_due(args, inputs, run, models, update)
        training.start_update()
        n = round(args.samples ** (update / max(1, args.updates - 1)))
        queries, uniforms = script.draw_batch(args, inputs.queries, update)
        training.log(replace(models, n=n).respond(args, inputs.codec, queries, uniforms), [], metrics)
        training.checkpoint()
    return script.save_and_evaluate(args, inputs, run, models)


if __name__ == "__main__":
    script.main(settings=Args, algorithm=best_of_n)
