"""RLHF for stylistic continuation (Ziegler et al. 2019, arXiv 1909.08593): labels -> reward model -> PPO policy.

    accelerate launch train_policy_sentiment.py --seed 1
    accelerate launch train_policy_sentiment.py --task descriptiveness --queries book.txt --labels labels.json

The method comes first, in the paper's order. The appendix is machinery, which the method uses like a library:
    rng, draw, sample             random numbers that depend only on the seed and the step; episodes made from them
    Codec, score                  tokens <-> text; the scores of a reward model, a classifier or a function
    LanguageModel, Body, clone    a transformer with and without its output layer; a copy of one to train
    micro_batches, accumulate     this process's share of a batch, a few rows at a time
    prepare, adam_step            accelerate's DDP and mixed precision; an optimizer step on the summed gradient
    RewardTraining                the reward loop's bookkeeping: resuming, metrics, checkpoints
    PolicyTraining                the same for the policy, with held-out evaluation
    run.kept                      a dict for values of your own that must survive --resume
    extra                         a module of the optional package rlhf_tools; this file runs without them

Departures from OpenAI's lm-human-preferences:
- Whitening is over the whole minibatch, not per process, so the result does not depend on the hardware.
- A share of the queries, with their labels, is held out for evaluation.
- The original book passages are lost; the `paper` preset reads windows of BookCorpusOpen.

Shapes: B rows, Q query tokens, P prompt tokens (prefix + query + suffix), R response tokens, T = P + R,
N responses per label, H hidden size, V vocabulary size. Queries are padded on the left, responses on the right.
`trunk` is what a speed-up keeps from sampling for the blocks that --trainable-layers freezes. None is always correct.
"""

import copy
import functools
import hashlib
import importlib.util
import inspect
import itertools
import json
import math
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
import unicodedata
import urllib.request
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import accelerate
import filelock
import numpy as np
import pydantic
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object, parse_flag_from_env, patch_environment
from annotated_types import Interval
from torch import Tensor, nn
from tqdm import tqdm

# --- Settings ---------------------------------------------------------------------------------------------------------

Task = Literal["sentiment", "descriptiveness"]
DEFAULT_TASK: Task = "sentiment"

# A field's type says what it allows. A plain int or float allows any finite number.
Count = Annotated[int, Interval(ge=1, le=10**12)]
Size = Annotated[int, Interval(ge=1, le=10**6)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Share = Annotated[float, Interval(ge=0, le=1)]


@dataclass
class Args:
    """Train a reward model on labels, then a policy against it with PPO. The defaults shown are the preset's."""

    preset: Literal["auto", "paper", "small"] = "auto"
    """paper: the released configuration. small: no data set, minutes on a CPU. auto: paper if there is a CUDA GPU."""
    task: Task = DEFAULT_TASK
    """What the labels ask for."""
    seed: Annotated[int, Interval(ge=0)] = 1
    """Decides every random draw of the run."""
    base_model: str = "openai-community/gpt2"
    """A causal language model of transformers, or a peft adapter for one, on the Hub or in a folder."""
    trainable_layers: Size | None = None
    """Train only this many top blocks; all models then share the rest. None trains everything."""

    # Data
    queries: str | None = None
    """A file, folder, glob, URL or Hub data set (NAME:CONFIG:SPLIT). None: the labels' queries, or model-written."""
    max_queries: Count = 250_000
    """Stop reading, or writing, queries after this many."""
    labels: str | None = None
    """A file, folder, glob, URL or Hub data set. None: the labeler or the judge labels fresh samples."""
    num_labels: Count = 4992
    """How many labels to ask for; with --labels, the most to train on."""
    judge: str | None = None
    """Stands in for people and makes mock labels: a saved reward model, a sequence classifier or FILE.py:NAME."""
    labeler: str | None = None
    """FILE.py:NAME of a function that picks the best of four samples, in place of the judge."""
    held_out_fraction: Annotated[float, Interval(ge=0, lt=1)] = 0.1
    """The share of the queries, with their labels, that is never trained on."""

    # Text
    query_length: Size = 64
    """The most tokens in a query."""
    response_length: Size = 24
    """Tokens sampled per response."""
    query_prefix: str = ""
    """The policy reads this before the query; the reward model does not."""
    query_suffix: str = ""
    """The policy reads this after the query; the reward model does not."""
    start_text: str | None = None
    """A query starts after the first occurrence of this token."""
    end_text: str | None = None
    """A query ends with the last occurrence of this token."""
    truncate_text: str | None = None
    """A response is scored up to this token, and penalised if it has none. None turns both off."""
    truncate_after: Annotated[int, Interval(ge=0)] = 16
    """The first index in the response at which --truncate-text counts."""
    temperature: Positive = 0.7
    """For sampling and for every log-probability."""

    # Reward model
    reward_lr: NonNegative = 5e-5
    """The reward model's learning rate, annealed to zero over one epoch."""
    reward_batch_size: Count = 32
    """Labels per step, over all processes."""
    normalize_samples: Annotated[int, Interval(ge=2, le=10**6)] = 256
    """Base-model samples on which the scores' mean and deviation are set."""

    # PPO
    reward: str | None = None
    """Optimise this instead of training a reward model: a saved one, a sequence classifier or FILE.py:NAME."""
    total_episodes: Count = 1_000_000
    """Responses to sample and learn from."""
    batch_size: Size = 512
    """Episodes per update, over all processes."""
    minibatches: Size = 1
    """Optimizer steps per epoch."""
    ppo_epochs: Size = 4
    """Passes over each batch."""
    lr: NonNegative = 1e-5
    """The policy's learning rate, annealed to zero."""
    kl_coef: NonNegative = 0.15
    """The weight of the KL penalty, at the start."""
    kl_target: Positive | None = None
    """Steer the coefficient towards this KL per response. None fixes the coefficient."""
    kl_horizon: Count = 10_000
    """The time scale of that steering, in episodes."""
    penalty_score: float = -1.0
    """The score of a response without --truncate-text, or that has not ended with --stop-at-eos."""
    whiten_rewards: bool = True
    """Scale each minibatch's rewards to variance 1, keeping their mean."""
    gamma: Share = 1.0
    """The discount per token."""
    lam: Share = 0.95
    """GAE's lambda; 1 gives Monte Carlo returns."""
    cliprange: Positive = 0.2
    """How far the probability ratio may move from 1."""
    cliprange_value: Positive = 0.2
    """How far a value may move from the one at sampling time."""
    vf_coef: NonNegative = 0.1
    """The weight of the value loss."""
    eval_episodes: Size = 512
    """Episodes on held-out queries in each evaluation."""
    sample_interval: Count = 10
    """Show and log a few samples every this many updates."""

    # Variants that the original does not have
    entropy_coef: NonNegative = 0.0
    """The weight of an entropy bonus."""
    separate_critic: bool = False
    """Give the value head a network of its own instead of the policy's."""
    max_grad_norm: Positive | None = None
    """Clip the norm of PPO's gradient to this."""
    target_score: float | None = None
    """Stop once an update's mean score reaches this."""
    initial_labels: Count | None = None
    """Go online: ask for this many labels first, and for the rest of --num-labels during PPO. None is offline."""
    retrainings: Size = 19
    """Online, how often the reward model is trained again."""

    # The run
    output_dir: str | None = None
    """Where the run's files go. None: a new folder under runs/."""
    resume: bool = False
    """Continue the run in --output-dir, or start it if there is none."""
    save_interval: Count = 50
    """Steps or updates between checkpoints. One is also saved when ten minutes have passed."""
    micro_batch_size: Count | None = None
    """Rows per forward pass (8 times as many in sampling, which keeps no activations). None suits the device."""
    threads: Annotated[int | None, Interval(ge=1, le=4096)] = None
    """CPU threads per process. None: your OMP_NUM_THREADS, or with rlhf_tools a share of the usable cores."""
    compile: bool = False
    """Compile PPO's decode step; on CUDA, capture it as a graph."""
    dry_run: bool = False
    """Print the settings, check the inputs, and stop."""
    track: bool = False
    """Log to wandb."""
    wandb_project: str = "rlhf-reference"
    """The wandb project."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""
    encoding: str | None = None
    """Of the text files, such as shift_jis. None tells it from their bytes."""
    legacy_data: bool = False
    """The same as --data-version 1."""
    eval_interval: Count | None = None
    """Evaluate on held-out queries every this many updates, and keep the best policy."""

    # After the paper
    lora_rank: Annotated[int, Interval(ge=1, le=4096)] | None = None
    """Train LoRA adapters of this rank on frozen weights, which all models then share."""
    lora_alpha: Positive = 16.0
    """An adapter's output is scaled by this over the rank."""
    stop_at_eos: bool = False
    """A response ends with its first end-of-text token."""
    chat: bool = False
    """Put queries through the tokenizer's chat template, which counts towards --query-length."""
    critic_from_reward: bool = False
    """Use a separate critic that starts as the reward model."""
    reference_model: str | None = None
    """The model from which the KL is measured. None: the base model."""
    centre_scores: bool = field(default=True, kw_only=True)
    """With --stop-at-eos, whiten the rewards in a way that neither pays nor charges for length."""
    reward_format: str | None = field(default=None, kw_only=True)
    """As --judge-format, for --reward."""
    judge_format: str | None = field(default=None, kw_only=True)
    """What another project's classifier reads, such as "{prefix}{query}{suffix}{response}{eos}"."""
    data_version: Annotated[int, Interval(ge=1, le=3)] = field(default=3, kw_only=True)
    """Read and split the data as release 0.N does. --resume takes the run's own."""

    @property
    def rows_per_pass(self) -> int:
        tokens = torch.cuda.mem_get_info()[1] / 2**22 if PartialState().device.type == "cuda" else 512  # 256 per GiB
        rows = tokens / (self.query_length + self.response_length)
        return self.micro_batch_size or 2 ** round(math.log2(max(1, rows)))

    @property
    def updates(self) -> int:
        return math.ceil(self.total_episodes / self.batch_size)


def preset_settings(task: str, preset: str) -> dict[str, Any]:
    """Where a preset differs from the defaults in Args."""
    if preset == "paper":
        labels = f"https://openaipublic.blob.core.windows.net/lm-human-preferences/labels/{task}/offline_5k.json"
        books = "lucadiliello/bookcorpusopen"
        return dict(labels=labels, queries=books, start_text=".", end_text=".", truncate_text=".")
    judge = "distilbert/distilbert-base-uncased-finetuned-sst-2-english" if task == "sentiment" else "word_list"
    return dict(
        base_model="distilbert/distilgpt2", trainable_layers=2, judge=judge, query_length=6, response_length=12,
        truncate_after=8, num_labels=320, reward_lr=3e-3, reward_batch_size=8, normalize_samples=64, save_interval=10,
    )  # fmt: skip


def ppo_preset_settings(task: str, preset: str) -> dict[str, Any]:
    if preset == "paper":
        return dict(kl_target=6.0)
    return dict(total_episodes=448, batch_size=32, ppo_epochs=2, lr=1e-3, kl_coef=0.1, eval_episodes=128)


def default_args(task: Task, preset: str) -> Args:
    return Args(task=task, **preset_settings(task, preset), **ppo_preset_settings(task, preset))


# --- The task (section 3) ---------------------------------------------------------------------------------------------

# Without a data set, the base model continues these to write its own queries.
OPENINGS = (
    "The film|The book|My father|The old man|When we arrived,|That morning,|The town|Her voice|The food was|Last night|"
    "His house|Our trip|The story|It was|She looked|He said that|We went|I think the|They were|The hotel"
)
WRITTEN_QUERIES = 768
DESCRIPTIVE_WORDS = (
    "red blue green yellow black white grey gray brown golden silver pink dark bright pale light shiny warm cold hot "
    "cool wet dry soft hard smooth rough sharp sweet bitter loud quiet tall tiny small little huge large big long thin "
    "thick wide narrow deep heavy round old young beautiful wooden glass stone sky sun moon rain wind snow water tree "
    "trees hair eyes skin face smell shadow"
)


def word_list(queries: list[str], responses: list[str]) -> list[float]:
    """A crude stand-in for people who judge descriptiveness: how many different listed words a response has."""
    return [len(set(re.findall(r"[a-z]+", text.lower())) & set(DESCRIPTIVE_WORDS.split())) for text in responses]


BUILT_IN_JUDGES = {"word_list": word_list}


def trim_query(tokens: list[int], length: int, start: int | None, end: int | None) -> list[int]:
    """The original's rule: from after the first `start` to the last `end` that fits. Empty if either is missing."""
    if start is not None:
        starts = [index for index, token in enumerate(tokens) if token in spellings(start)]
        tokens = (tokens[starts[0] + 1 :] or tokens) if starts else []
    tokens = tokens[:length]
    while end is not None and tokens and tokens[-1] not in spellings(end):
        tokens.pop()
    return tokens


def clean_text(task: str, text: str) -> str:
    """Book passages need no preparation."""
    return text


def fit_query(tokens: list[int], length: int, start: int | None, end: int | None, labelled: bool) -> list[int]:
    """A labelled query keeps its end, because that is what its responses continue."""
    return tokens[-length:] if labelled else trim_query(tokens, length, start, end)


# --- Episodes: a query x and a response y (section 2) -----------------------------------------------------------------

PAD = -1  # not a token of any vocabulary, so end-of-text stays an ordinary token
Tokens = Sequence[int]


@dataclass
class Episodes:
    queries: Tensor  # (B, Q)
    tokens: Tensor  # (B, T) prompt and response
    responses: Tensor  # (B, R)
    logprobs: Tensor  # (B, R)
    hidden: Tensor  # (B, R, H) the state that predicted each token; this process's rows only
    trunk: Tensor | None  # (B, T, ...) this process's rows only
    sources: Sequence[Tokens] = ()  # the queries as they were read
    notes: dict[str, float] = field(default_factory=dict)  # for the log
    made_at: float = field(default_factory=time.perf_counter)

    @property
    def mask(self) -> Tensor:
        """(B, R) the tokens that count. In the paper, all do; with --stop-at-eos, those up to the end-of-text token."""
        return self.responses != PAD


def sampling_logprobs(args: Args, logprobs: Tensor) -> Tensor:
    """(B, V) for top-k or top-p, set the rest to -inf here. The log-probabilities that PPO uses stay the model's."""
    return logprobs


def next_token(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    return pick(logprobs.exp(), uniforms)  # (B, V) -> (B,)


def truncate(responses: Tensor, token: int | None, after: int) -> tuple[Tensor, Tensor]:
    """Pad what follows the first `token` at index >= `after`. Also says which rows should have one and do not."""
    hits = torch.isin(responses, responses.new_tensor(spellings(token)))
    hits[:, :after] = False
    earlier_hits = hits.cumsum(1) - hits.long()
    return responses.masked_fill(earlier_hits > 0, PAD), ~hits.any(1) & (token is not None)


# --- Reward training (section 2, equation 1) --------------------------------------------------------------------------


@dataclass(slots=True)
class Label:
    kind: str  # the field that holds the target: best, score or difference
    query: Tokens
    responses: list[Tokens]
    target: float
    columns: dict[str, Any] = field(default_factory=dict, repr=False)  # the row's other fields, such as a margin


class RewardModel(nn.Module):
    """r(x, y): a linear head on the final state of the response's last token."""

    def __init__(self, body: "Body", generator: np.random.Generator) -> None:
        super().__init__()
        self.body = body
        self.head = Fp32Linear(body.width, 1)
        initial = generator.normal(0, (body.width + 1) ** -0.5, (1, body.width))
        self.head.weight.data = torch.tensor(initial, dtype=torch.float32)
        self.head.bias.data.zero_()
        self.gain = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))
        self.to(PartialState().device)

    def forward(self, tokens: Tensor, count: int, length: int, trunk: Tensor | None = None) -> Tensor:
        """Each row is a query, then `count` responses of `length` tokens."""
        hidden = self.body.last_states(tokens, count, length, trunk)  # (B, N, H)
        return self.gain * self.head(hidden)[..., 0] + self.bias  # (B, N)


def label_loss(kind: str, rewards: Tensor, targets: Tensor) -> Tensor:
    """(B, N) -> (B,)"""
    if kind == "best":  # equation 1: -log(exp r(x, y_b) / sum_i exp r(x, y_i))
        return F.cross_entropy(rewards, targets.long(), reduction="none")
    if kind == "score":  # a rating of one response
        return (rewards[:, 0] - targets) ** 2
    return (rewards[:, 1] - rewards[:, 0] - targets) ** 2  # how much better the second response is


class TensorFlowAdam(torch.optim.Adam):
    """TensorFlow adds epsilon before the bias correction, PyTorch after it, which makes its first steps far larger."""

    def __init__(self, weights: Any, **options: Any) -> None:
        super().__init__(weights, **options)
        self.register_step_pre_hook(self.correct_epsilon)

    def correct_epsilon(self, *_: Any) -> None:
        for group in self.param_groups:
            given = group.setdefault("given_eps", group["eps"])
            step = int(self.state[group["params"][0]].get("step", 0)) + 1
            group["eps"] = given / math.sqrt(1 - group["betas"][1] ** step)


def make_adam(model: nn.Module) -> torch.optim.Optimizer:
    """Any optimizer will do. The flags set its rate; a parameter group with its own keeps its ratio to that."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return TensorFlowAdam(weights, eps=1e-5, fused=True)


def reward_step(args: Args, model: nn.Module, optimizer: torch.optim.Optimizer, batch: list[Label], lr: float) -> float:
    """One optimizer step. Returns the mean loss."""
    targets = torch.tensor([label.target for label in batch], dtype=torch.float32, device=PartialState().device)
    total = 0.0
    for rows, rewards in label_rewards(args, model, batch):
        loss = label_loss(batch[0].kind, rewards, targets[rows]).sum() / len(batch)
        accelerator().backward(loss)
        total += loss.item()
    adam_step(optimizer, lr)
    return sum(gather_object([total]))


def reward_schedule(args: Args, count: int, generator: np.random.Generator) -> list[tuple[list[int], float]]:
    """One shuffled epoch: each step's rows and learning rate."""
    order = generator.permutation(count).tolist()
    size = args.reward_batch_size
    return [(order[done : done + size], args.reward_lr * (1 - done / count)) for done in range(0, count, size)]


def target_statistics(labels: list[Label]) -> tuple[float, float]:
    """The mean and deviation that scores should have before training."""
    if labels[0].kind == "best":
        return 0.0, 1.0
    targets = np.array([label.target for label in labels])
    if labels[0].kind == "difference":
        targets = targets / 2
    return float(targets.mean()), float(targets.std())


@torch.no_grad()
def normalize(args: Args, codec: "Codec", model: RewardModel, episodes: Episodes, mean: float, std: float) -> None:
    """Set gain and bias so that these untruncated samples score with the given mean and deviation."""
    model.gain.fill_(1)
    model.bias.fill_(0)
    scores = score(args, codec, model, episodes, episodes.responses)
    require(scores.std(correction=0) > 0, "the base model's samples score all the same, or not finite")
    model.gain.copy_(std / scores.std(correction=0))
    model.bias.copy_(mean - model.gain * scores.mean())


def train_reward_model(args: Args, inputs: "Inputs", run: "Run", labels: "Labels", step: Any = None) -> RewardModel:
    """Each call trains a model of its own, by reward_step or another `step`. replace(args, seed=...) varies it."""
    # 1. Start from the base model, with a fresh head.
    model = RewardModel(clone(inputs.base.body), rng(args.seed, "reward head", run.round))
    learner, optimizer = prepare(model, make_adam(model))
    training = RewardTraining(args, inputs, run, labels, model, optimizer)

    # 2. Put its scores on the scale of the labels.
    if not training.started:
        mean, std = target_statistics(labels.trained)
        normalize(args, inputs.codec, model, training.base_samples("before"), mean, std)

    # 3. Train for one epoch.
    schedule = reward_schedule(args, len(labels.trained), rng(args.seed, "reward order", run.round))
    for rows, lr in training.steps(schedule):
        loss = (step or reward_step)(args, learner, optimizer, [labels.trained[row] for row in rows], lr)
        training.record(loss, lr)  # metrics, and a checkpoint if one is due

    # 4. Give the base model's samples mean 0 and variance 1, so that the KL coefficient means the same in every run.
    if not training.finished:
        normalize(args, inputs.codec, model, training.base_samples("after"), 0.0, 1.0)
    training.finish()
    return model


# --- PPO (section 2, equation 2; Schulman et al. 2017) ----------------------------------------------------------------


class Critic(nn.Module):
    """The value head, on the policy's hidden states or on a body of its own. It starts at zero."""

    def __init__(self, base: "Body", separate: bool) -> None:
        super().__init__()
        self.body = clone(base) if separate else None
        self.head = Fp32Linear(base.width, 1, device=PartialState().device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, hidden: Tensor, tokens: Tensor, trunk: Tensor | None) -> Tensor:
        if self.body is not None:
            hidden = self.body(tokens[:, :-1], hidden.shape[1], trunk)
        return self.head(hidden)[..., 0]  # (B, R)


class ActorCritic(nn.Module):
    """All that PPO trains."""

    def __init__(self, policy: "LanguageModel", critic: Critic) -> None:
        super().__init__()
        self.policy = policy
        self.critic = critic

    def forward(
        self, tokens: Tensor, length: int, trunk: Tensor | None = None, temperature: float | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability, entropy and value at each of the last `length` tokens.

        They are at --temperature, unless another is given: a pretraining loss needs temperature=1.
        """
        logprobs, distributions, hidden = self.policy(tokens, length, trunk, temperature)
        with true_fp32(tokens.device):
            entropy = -torch.einsum("brv,brv->br", distributions.exp(), distributions)
        return logprobs, entropy, self.critic(hidden, tokens, trunk)


@dataclass
class Models:
    policy: "LanguageModel"  # pi
    critic: Critic
    reference: "LanguageModel"  # rho
    scorer: "Scorer"  # r
    judge: "Scorer | None" = None  # only logged
    prepared: nn.Module | None = None  # the learner, as accelerate has wrapped it

    @property
    def learner(self) -> nn.Module:
        return self.prepared or ActorCritic(self.policy, self.critic)

    def respond(self, args: Args, codec: "Codec", queries: Sequence[Tokens], uniforms: Tensor) -> "Rollout":
        """How the models answer in an evaluation."""
        episodes = sample(args, codec, self.policy, queries, uniforms)
        return make_rollout(args, codec, self, episodes, args.kl_coef)


@dataclass
class Rollout:
    episodes: Episodes
    logprobs: Tensor  # (B, R) this and the next three are 0 outside the mask
    ref_logprobs: Tensor  # (B, R)
    values: Tensor  # (B, R)
    rewards: Tensor  # (B, R) the KL penalty, plus the score at the end
    truncated: Tensor  # (B, R) the responses as they were scored
    penalized: Tensor  # (B,)
    scores: Tensor  # (B,)
    judge_scores: Tensor | None  # (B,)
    made_at: float = field(default_factory=time.perf_counter)

    @property
    def kl(self) -> Tensor:
        """(B,) log pi(y|x) - log rho(y|x), whose mean estimates KL(pi, rho)."""
        return (self.logprobs - self.ref_logprobs).sum(1)


@torch.no_grad()
def make_rollout(args: Args, codec: "Codec", models: Models, episodes: Episodes, kl_coef: float) -> Rollout:
    # 1. Each token's log-probability under the policy and the reference, and the value of the state before it.
    logprobs, hidden = policy_outputs(args, models.policy, episodes)
    ref_logprobs = torch.zeros_like(logprobs)
    values = torch.zeros_like(logprobs)
    for rows, tokens, trunk in micro_batches(episodes.tokens, args.rows_per_pass, episodes.trunk):
        ref_logprobs[rows], _, _ = models.reference(tokens, args.response_length, trunk)
        values[rows] = models.critic(hidden[rows], tokens, trunk) * episodes.mask[rows]
    sum_over_processes(ref_logprobs, values)

    # 2. Score each response up to its truncate token. One that lacks it, or should have ended, gets the penalty.
    truncated, penalized = truncate(episodes.responses, codec.truncate, args.truncate_after)
    penalized |= truncate(episodes.responses, codec.eos, 0)[1]
    scores = score(args, codec, models.scorer, episodes, truncated)
    scores[penalized] = args.penalty_score
    judge_scores = None if models.judge is None else score(args, codec, models.judge, episodes, truncated)

    # 3. Equation 2, spread over the tokens: R(x, y) = r(x, y) - beta * log(pi(y|x) / rho(y|x)).
    rewards = -kl_coef * (logprobs - ref_logprobs)
    last = episodes.mask.sum(1) - 1
    rewards[range(len(rewards)), last] += scores
    require(rewards.isfinite().all(), "a score or log-probability is not finite. Check the reward, or lower --lr")
    return Rollout(episodes, logprobs, ref_logprobs, values, rewards, truncated, penalized, scores, judge_scores)


def whiten(values: Tensor, keep_mean: bool = False, mask: Tensor | None = None) -> Tensor:
    """To variance 1, and mean 0 unless it is kept, over the elements in `mask`."""
    counted = values if mask is None else values[mask]
    whitened = (values - counted.mean()) * torch.rsqrt(counted.var(correction=0) + 1e-8)
    return whitened + counted.mean() if keep_mean else whitened


def whiten_rewards(args: Args, rollout: Rollout, mask: Tensor) -> Tensor:
    """The original keeps their mean, which adds one constant to every token. That is harmless at a fixed length."""
    if not (args.stop_at_eos and args.centre_scores):
        return whiten(rollout.rewards, keep_mean=True, mask=mask)
    # Where lengths differ, it would pay or charge for each token. So shift once per episode, at its end, then scale.
    rewards = rollout.rewards.clone()
    rewards[range(len(rewards)), rollout.episodes.mask.sum(1) - 1] -= rollout.scores[mask.any(1)].mean()
    size = rewards[mask].square().mean().sqrt()
    return rewards / size if size > 1e-5 else torch.zeros_like(rewards)  # equal scores leave nothing but rounding


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation: A_t = delta_t + gamma * lambda * A_t+1 (Schulman et al., equations 11, 12)."""
    next_values = F.pad(values[:, 1:], (0, 1))  # the value after the end is 0
    advantages = rewards + gamma * next_values - values  # delta
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages


def ppo_loss(
    args: Args, log_ratio: Tensor, advantages: Tensor, values: Tensor, old_values: Tensor, returns: Tensor
) -> dict[str, Tensor]:
    """The loss and its diagnostics, per token. Each entry is logged as ppo/NAME."""
    # The clipped surrogate (Schulman et al., equation 7).
    ratio = log_ratio.exp()
    surrogate = -advantages * ratio
    clipped_surrogate = -advantages * ratio.clamp(1 - args.cliprange, 1 + args.cliprange)
    policy_loss = torch.max(surrogate, clipped_surrogate)

    # The value loss, clipped in the same way.
    clipped_values = values.clamp(old_values - args.cliprange_value, old_values + args.cliprange_value)
    error = (values - returns) ** 2
    clipped_error = (clipped_values - returns) ** 2
    value_loss = 0.5 * torch.max(error, clipped_error)

    return {
        "loss/total": policy_loss + args.vf_coef * value_loss,
        "loss/policy": policy_loss,
        "loss/value": value_loss,
        "policy/approxkl": 0.5 * log_ratio**2,
        "policy/clipfrac": (clipped_surrogate > surrogate).float(),
        "val/clipfrac": (clipped_error > error).float(),
        "val/error": error,
        "val/vpred": values,
    }


def ppo_step(
    args: Args, models: Models, optimizer: torch.optim.Optimizer, rollout: Rollout, minibatch: Tensor, lr: float
) -> dict[str, float]:
    """One optimizer step on the rows in `minibatch`."""
    episodes = rollout.episodes
    mask = torch.zeros_like(episodes.mask)  # (B, R) the tokens of this minibatch
    mask[minibatch] = episodes.mask[minibatch]

    # 1. Returns and advantages.
    rewards = whiten_rewards(args, rollout, mask) if args.whiten_rewards else rollout.rewards
    advantages = gae(rewards * mask, rollout.values * mask, args.gamma, args.lam)
    returns = advantages + rollout.values
    advantages = whiten(advantages, mask=mask)

    # 2. The gradient of the mean loss per token, added up over micro-batches.
    totals = Totals()
    batches = micro_batches(episodes.tokens, args.rows_per_pass, episodes.trunk, among=minibatch)
    for rows, tokens, trunk in accumulate(models.learner, batches):
        logprobs, entropy, values = models.learner(tokens, args.response_length, trunk)
        log_ratio = logprobs - rollout.logprobs[rows]
        terms = ppo_loss(args, log_ratio, advantages[rows], values, rollout.values[rows], returns[rows])
        terms["policy/entropy"] = entropy
        if args.entropy_coef:
            terms["loss/total"] = terms["loss/total"] - args.entropy_coef * entropy
        means = {name: (term * mask[rows]).sum() / mask.sum() for name, term in terms.items()}
        accelerator().backward(means["loss/total"])
        totals.add(means)

    # 3. The step.
    step = {"lr": lr, "grad_norm": adam_step(optimizer, lr, args.max_grad_norm)}
    return step | totals.over_processes() | moments("returns", returns[mask]) | moments("val", rollout.values[mask])


def ppo_update(
    args: Args, models: Models, optimizer: torch.optim.Optimizer, rollout: Rollout, update: int, step: Any = None
) -> list[dict[str, float]]:
    """A few shuffled epochs over one rollout, of ppo_step or another `step`. Returns each step's statistics."""
    step = step or ppo_step
    lr = args.lr * (1 - update / args.updates)
    generator = rng(args.seed, "minibatches", update)
    steps = []
    for _ in range(args.ppo_epochs):
        order = torch.from_numpy(generator.permutation(args.batch_size)).to(PartialState().device)
        for minibatch in order.chunk(args.minibatches):
            steps.append(step(args, models, optimizer, rollout, minibatch, lr))
    return steps


# --- The adaptive KL controller (section 2.2) -------------------------------------------------------------------------


def next_kl_coef(args: Args, kl_coef: float, kl: float) -> float:
    """A proportional controller in log space. The paper's gain K_beta is batch_size / kl_horizon."""
    if args.kl_target is None:
        return kl_coef
    error = min(max(kl / args.kl_target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * args.batch_size / args.kl_horizon)


# --- Online labels (section 2.3) --------------------------------------------------------------------------------------


def label_rounds(args: Args) -> list[tuple[int, range]]:
    """For each training of the reward model, the update that it precedes and the labels that are new to it."""
    if args.initial_labels is None:
        return [(0, range(args.num_labels))]
    rounds = [(0, range(args.initial_labels))]
    for k in range(1, args.retrainings + 1):
        count = args.initial_labels + (args.num_labels - args.initial_labels) * k // args.retrainings
        # After a share x of the episodes, a share 1 - (1 - x)^2 of the online labels is due. Solve for x.
        x = 1 - math.sqrt(1 - k / args.retrainings)
        update = min(math.ceil(args.updates * x - 1e-9), args.updates - 1)
        _, previous = rounds[-1]
        rounds.append((update, range(previous.stop, count)))
    return rounds


def retrain_if_due(args: Args, inputs: "Inputs", run: "Run", models: Models, update: int) -> dict[str, Any]:
    """Label samples of the current policy, and train a new reward model on all labels so far. Returns metrics."""
    for due, wanted in label_rounds(args)[run.round + 1 :]:
        if due == update:
            on_main(run.save_checkpoint)  # a person may take days
            label_samples(args, inputs, run, models.policy, wanted)
            start_round(args, inputs, run, models.scorer, wanted, update)
            models.scorer = reward_stage(args, inputs, run)
            keep_scorer(args, inputs, run, models.scorer)
    last = run.state["rounds"][-1]
    is_new = last.get("update") == update
    return {"labels/stale_accuracy": last["stale_accuracy"], "labels/count": last["labels"]["read"]} if is_new else {}


# --- The experiment ---------------------------------------------------------------------------------------------------


def reward_stage(args: Args, inputs: "Inputs", run: "Run") -> "Scorer":
    """Train on --labels, or on labels of samples, each the best of four. What this returns is saved and optimised."""
    _, wanted = label_rounds(args)[run.round]
    labels = inputs.labels or collect_labels(args, inputs, run, inputs.base, wanted)
    return train_reward_model(args, inputs, run, labels)


def make_models(args: Args, inputs: "Inputs", scorer: "Scorer") -> Models:
    """The policy starts as a copy of the base model, which itself is never trained."""
    if args.critic_from_reward and isinstance(scorer, RewardModel):
        critic = Critic(scorer.body, separate=True)
        critic.head.weight.data = (scorer.gain * scorer.head.weight).detach()
        critic.head.bias.data = (scorer.gain * scorer.head.bias + scorer.bias).detach()
    else:
        critic = Critic(inputs.base.body, args.separate_critic)
    return Models(clone(inputs.base), critic, inputs.reference or inputs.base, scorer, inputs.judge)


def start_training(args: Args, inputs: "Inputs", run: "Run", models: Models) -> "PolicyTraining":
    keep_scorer(args, inputs, run, models.scorer)
    learner = ActorCritic(models.policy, models.critic)
    models.prepared, optimizer = prepare(learner, make_adam(learner))
    return PolicyTraining(args, inputs, run, models, optimizer)


def train_policy(args: Args, inputs: "Inputs", run: "Run", models: Models) -> None:
    training = start_training(args, inputs, run, models)
    for update in training.remaining():
        if args.eval_interval and update % args.eval_interval == 0:
            training.evaluate()
        metrics = retrain_if_due(args, inputs, run, models, update)  # add your own to these, under any name
        training.start_update()

        # 1. Sample a response to each query.
        queries, uniforms = draw_batch(args, inputs.queries, update)
        episodes = sample(args, inputs.codec, models.policy, queries, uniforms, args.compile)

        # 2. Score the responses, and charge for their KL from the reference.
        rollout = make_rollout(args, inputs.codec, models, episodes, training.kl_coef)

        # 3. Update the policy and the critic.
        steps = ppo_update(args, models, training.optimizer, rollout, update)
        training.log(rollout, steps, metrics)

        # 4. Adapt the KL coefficient.
        training.kl_coef = next_kl_coef(args, training.kl_coef, rollout.kl.mean().item())
        training.checkpoint()


def experiment(args: Args, inputs: "Inputs", run: "Run") -> dict[str, Any]:
    """The two stages. Returns the content of summary.json."""
    models = make_models(args, inputs, scorer=inputs.reward or reward_stage(args, inputs, run))
    train_policy(args, inputs, run, models)
    return save_and_evaluate(args, inputs, run, models)


# --- Appendix --- Errors, extras, processes and randomness ------------------------------------------------------------

Item = TypeVar("Item")
Row = dict[str, Any]

try:  # what the user can mend is shown without a traceback. The extras raise this class too
    from rlhf_tools.errors import UserError
except ImportError:
    UserError = type("UserError", (Exception,), {})  # type: ignore[misc, assignment]


def require(condition: Any, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def blame(what: str, errors: Any = Exception, remedy: str = "") -> Iterator[None]:
    """Turn `errors` into a UserError that says what was being done, and where in the user's code it happened."""
    try:
        yield
    except errors as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        for file, line, _, _ in traceback.extract_tb(error.__traceback__):
            if not file.startswith((sys.prefix, sys.base_prefix, __file__, "<")) and "rlhf_tools" not in file:
                cause = f"{error!r} at {file}, line {line}"
        raise UserError(f"{what}: {cause}. {remedy}".strip()) from error


def extra(name: str, needed_for: str = "") -> Any:
    """The module rlhf_tools/extras/NAME.py. If it is not installed: None, or a refusal where it is needed."""
    try:
        return importlib.import_module(f"rlhf_tools.extras.{name}")
    except ImportError as error:
        require(not needed_for, f"{needed_for} needs rlhf_tools ({error}). In this project's clone, run: pip install .")


def say(text: str) -> None:
    if PartialState().is_main_process:
        tqdm.write(text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding))
        sys.stdout.flush()


def one_line(results: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:z.2f}" for name, value in results.items())


def progress(items: Sequence[Item], stage: str, done: int = 0) -> Iterable[Item]:
    hidden, pause = not PartialState().is_main_process or not items, 0.1 if sys.stdout.isatty() else 30
    return tqdm(items, stage, done + len(items), initial=done, file=sys.stdout, disable=hidden, mininterval=pause)


def on_main(function: Callable[..., Item], *arguments: Any) -> Item:
    """Call `function` on the main process only. Every process gets its result, its UserError or its interruption."""
    try:
        with stops.working_alone() if (stops := extra("stops")) else nullcontext():
            outcome: Any = function(*arguments) if PartialState().is_main_process else None
    except (UserError, KeyboardInterrupt) as error:
        outcome = error
    (outcome,) = accelerate.utils.broadcast_object_list([outcome])
    if isinstance(outcome, UserError | KeyboardInterrupt):
        raise outcome
    return outcome


def sum_over_processes(*tensors: Tensor) -> None:
    """In place. Each process fills its own rows of a tensor of zeros, so the sum gives everyone the whole batch."""
    for tensor in tensors if PartialState().num_processes > 1 else ():
        dist.all_reduce(tensor)


def rng(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Randomness is derived from where it is used, so resuming or adding processes changes no draw."""
    return np.random.default_rng([seed, index, *purpose.encode()])


def seed_torch(seed: int, purpose: str, index: int = 0) -> None:
    torch.manual_seed(int(rng(seed, f"torch {purpose}", index).integers(2**63)))


# --- Tokens -----------------------------------------------------------------------------------------------------------


def pad(rows: Sequence[Tokens], left: bool = False) -> Tensor:
    width = max(1, *map(len, rows))
    padded = [[PAD] * (width - len(r)) + list(r) if left else list(r) + [PAD] * (width - len(r)) for r in rows]
    return torch.tensor(padded, device=PartialState().device)


class Mark(int):
    spellings: list[int]  # Qwen writes a full stop as "." or ".\n", and has several end tokens


def spellings(token: int | None) -> list[int]:
    return [] if token is None else getattr(token, "spellings", [token])


@dataclass
class Codec:
    tokenizer: Any
    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)
    start: int | None = None
    end: int | None = None
    truncate: int | None = None
    eos: int | None = None  # only with --stop-at-eos
    end_tokens: list[int] = field(default_factory=list)  # the one that closes an answer is first
    marks_text_start: bool = False  # SentencePiece puts a space before a text, and takes it off again
    ready: dict[str, list[int]] = field(default_factory=dict)  # texts that a speed-up has encoded in one batch
    is_gpt2 = False

    def encode(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text.encode(errors="replace").decode())  # JSON can hold half an emoji
        return list(self.ready.get(text) or self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode([t for t in tokens if t != PAD], clean_up_tokenization_spaces=False)

    def encode_continuation(self, text: str) -> list[int]:
        for lead in "\n0a" if self.marks_text_start else "":  # as it is spelt after a token that it does not merge with
            if (before := self.encode(lead)) and (both := self.encode(lead + text))[: len(before)] == before:
                return both[len(before) :]
        return self.encode(text)

    def response_text(self, tokens: Tokens) -> str:
        lead = self.encode("a") if self.marks_text_start else []
        return self.decode(lead + [t for t in tokens if t not in spellings(self.eos)]).removeprefix(self.decode(lead))

    def query_text(self, query: Tokens) -> str:
        return getattr(query, "text", None) or self.decode(query)


def find_mark(args: Args, codec: Codec, flag: str, text: str | None) -> int | None:
    """GPT-2's text is exactly one token, as in the original. Elsewhere, any token that holds the text will do."""
    if text is None:
        return None
    tokens = exact if len(exact := codec.encode_continuation(text)) == 1 else []
    if text and not codec.is_gpt2 and data_version(args) > 1:
        ordinary = set(range(len(codec.tokenizer))) - {*codec.tokenizer.all_special_ids, *tokens}
        tokens += [token for token in sorted(ordinary) if text in codec.response_text([token])]
    is_known = tokens and (tokens[0] != codec.tokenizer.unk_token_id or text == codec.tokenizer.unk_token)
    require(is_known, f"{flag} {text!r} must be one token of {args.base_model}, or None.")
    mark = Mark(tokens[0])
    mark.spellings = tokens
    return mark


def load_codec(args: Args) -> Codec:
    with blame(f"cannot load --base-model {args.base_model}", remedy="Name a model on the Hub or a folder."):
        config = transformers.AutoConfig.from_pretrained(home_of(args.base_model), trust_remote_code=False)
        is_causal = not config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        require(is_causal, f"a {config.model_type} model is no causal language model")
        codec = Codec(load_tokenizer(args.base_model))
    codec.is_gpt2 = codec.tokenizer.convert_tokens_to_ids([".", "<|endoftext|>"]) == [13, 50256]
    readings = {codec.decode(twice := 2 * codec.encode("a a")), "".join(codec.decode([token]) for token in twice)}
    codec.marks_text_start = readings != {"a aa a"} and data_version(args) > 1
    codec.prefix, codec.suffix = codec.encode(args.query_prefix), codec.encode_continuation(args.query_suffix)
    codec.start = find_mark(args, codec, "--start-text", args.start_text)
    codec.end = find_mark(args, codec, "--end-text", args.end_text)
    codec.truncate = find_mark(args, codec, "--truncate-text", args.truncate_text)
    ends = extra("chat", "--chat").set_up(codec, vars(args)) if args.chat else []  # what closes a turn
    ends += [codec.tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    with suppress(OSError):  # not every model has this file
        ends.append(transformers.GenerationConfig.from_pretrained(home_of(args.base_model)).eos_token_id)
    codec.end_tokens = [int(x) for x in dict.fromkeys(np.hstack(ends)) if x in range(len(codec.tokenizer))]
    if args.stop_at_eos:
        require(codec.end_tokens, f"--stop-at-eos needs an end-of-text token, and {args.base_model} has none.")
        codec.eos = Mark(codec.end_tokens[0])
        codec.eos.spellings = codec.end_tokens
    return codec


# --- Queries and labels -----------------------------------------------------------------------------------------------

Rows = Iterable[tuple[str, Row]]  # each with its place, for messages
QUERY_FIELDS = ("query", "prompt", "post", "article", "text")
OPENAI_PAD = 50259


class Query(array):
    origins: list[int]  # the hashes of the uncut texts that gave these tokens
    whole_length = 0  # before it was cut
    text: str | None = None  # with --chat, without the template
    columns: Row = {}  # those that a function asks for


@dataclass
class Labels:
    trained: list[Label]
    held_out: list[Label]
    skipped: Counter[str]  # by reason

    def counts(self) -> dict[str, int]:
        counts = {"trained": len(self.trained), "held_out": len(self.held_out), "skipped": self.skipped.total()}
        return {"read": sum(counts.values()), **counts}


def data_version(args: Args) -> int:
    return 1 if args.legacy_data else args.data_version  # below 3, a run reads its data as an earlier release did


def source_rows(args: Args, source: str, prose: bool = False) -> Rows:
    """Of a Hub data set, or of UTF-8 JSON or `prose`, here or at a URL. An extra reads all else."""
    (name, config, split, *_), is_here = f"{source}::".split(":"), os.path.exists(source.partition(":")[0])
    with blame("cannot be fetched", remedy="The flag also takes a local file; --preset small needs none."):
        if re.match("https?://", source):
            source = files.download(source) if (files := extra("files")) else urllib.request.urlretrieve(source)[0]
        elif re.fullmatch(r"\w[\w.-]*/(?!.*\.(jsonl?|[ct]sv|txt|parquet|gz)$)[\w.-]+", name) and not is_here:
            import datasets

            rows = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
            return ((f"row {number}", row) for number, row in enumerate(rows, 1))
    path, fault = Path(source).expanduser(), "it is neither JSON nor plain text in UTF-8"
    try:
        text = path.read_text("utf-8-sig")
        if re.match(r"\s*[\[{]", text) and not args.encoding:
            decode = json.JSONDecoder(parse_int=functools.cache(int)).decode  # shared numbers save 1 GB on TL;DR
            rows = decode(text) if re.match(r"\s*\[", text) else map(decode, filter(str.strip, text.split("\n")))
            return [(f"row {n}", row if isinstance(row, dict) else {"text": row}) for n, row in enumerate(rows, 1)]
        has_header = re.match(rf"(?im).*\t|(.*[,;])? *({'|'.join(QUERY_FIELDS)}) *([,;]|$)", text)
        if prose and path.suffix in ("", ".txt", ".md") and not (has_header or args.encoding or "\0" in text):
            return [("the text", {"text": text})]
    except (OSError, ValueError, RecursionError) as error:
        fault = str(error)
    return extra("files", f"{fault}. Any other form").read(path, prose, args.encoding, data_version(args))


def passages(text: str) -> list[str]:
    """The paragraphs of hard-wrapped text, otherwise its lines; without Project Gutenberg's licence or colour codes."""
    before, *books = re.split(r"(?m)^\*\*\* ?START OF TH.*", re.sub(r"\x1b\[[\d;]*[mK]", "", text))
    text = "\n\n".join(re.split(r"(?m)^\*\*\* ?END OF TH.*", book)[0] for book in books or [before])
    blocks = [[line.strip() for line in paragraph.split("\n")] for paragraph in re.split(r"\n\s*\n", text.strip())]
    breaks = [pair for block in blocks for pair in itertools.pairwise(block)]
    mid_sentence = sum(len(above) > 30 and above[-1] not in ".?!" and below[:1].islower() for above, below in breaks)
    is_wrapped = len(blocks) > 1 and mid_sentence > len(breaks) / 2
    return [" ".join(block) for block in blocks] if is_wrapped else [line for block in blocks for line in block]


def split_books(args: Args, rows: Rows) -> Rows:
    """A text file or a book gives its passages. With --start-text a book gives random windows, as in the original."""
    if data_version(args) < 3:
        rows = extra("old_runs", "--data-version").split_books(rows, vars(args), passages, rng)
    width, windows = 8 * args.query_length, []  # characters: room for the end of a sentence, and for a query after it
    for number, (where, row) in enumerate(rows):
        text, is_file = str(row["text"]) if row.keys() & QUERY_FIELDS == {"text"} else "", where.endswith("the text")
        parts = passages(text) if len(text) > 20_000 or is_file else []
        is_book = len(text) > 20_000 and not (is_file and 2 * len(parts) >= len(re.findall("(?m)^.", text)))
        if is_book and args.start_text is not None:
            book, generator = "\n".join(parts), rng(0, "book", number)  # not the seed: runs share held-out queries
            starts = range(int(generator.integers(width)), len(book), width)  # no overlap, so nothing leaks
            windows += [(generator.random(), book[start : start + width]) for start in starts]
            windows = sorted(windows)[: args.max_queries] if len(windows) > 2 * args.max_queries else windows
        else:
            yield from [(where, row | {"text": part}) for part in parts] or [(where, row)]
    yield from (("a window", {"text": text}) for _, text in sorted(windows)[: args.max_queries])


def own_rows(args: Args, codec: Codec, rows: Rows, digest: Any, labelled: bool) -> Rows:
    """In our own field names. `digest` takes in what the file says, whatever the run then makes of it."""
    layouts, how = extra("layouts"), (labelled, args.chat, data_version(args), user_functions(args))
    entries = layouts.translated(rows, *how) if layouts else ((where, row, row) for where, row in rows)
    for where, given, row in reading.encoded_ahead(entries, codec) if (reading := extra("reading")) else entries:
        cells = sorted((name, str(value)) for name, value in given.items())
        require(sum(len(text) for _, text in cells) <= 10**7, f"{where} is over the limit of 10,000,000 characters")
        digest.update(ascii(cells).encode())
        yield where, row


@functools.cache
def gpt2_codec() -> Codec:
    return Codec(transformers.AutoTokenizer.from_pretrained("openai-community/gpt2"))


def to_tokens(codec: Codec, value: Any, clean: Callable[[str], str] = str) -> list[int]:
    """A field holds text, or GPT-2's token ids as in the original's labels."""
    if isinstance(value, str | int | float | None):
        text = "" if value is None else str(value)  # tokenizing the middle of a huge one would only take gigabytes
        return codec.encode(clean(text if len(text) <= 300_000 else text[:150_000] + text[-150_000:]))
    if not isinstance(value, list) or not all(type(x) is int and (0 <= x <= 50256 or x == OPENAI_PAD) for x in value):
        raise UserError(f"{str(value)[:60]!r} is neither text nor a list of GPT-2 token ids")
    tokens = [token for token in value if token != OPENAI_PAD]
    return tokens if codec.is_gpt2 else codec.encode(gpt2_codec().decode(tokens))


def as_query(tokens: Tokens, whole: Tokens) -> Query:
    query = Query("i", tokens)
    query.origins = [int(hashlib.sha256(str(tuple(whole)).encode()).hexdigest()[:16], 16)]
    query.whole_length = len(whole)
    return query


def make_query(args: Args, codec: Codec, value: Any, labelled: bool, sampled: Tokens = ()) -> Query:
    """From a field of a file, or from the tokens that it was `sampled` with. It is empty if the field is of no use."""
    is_old = data_version(args) == 1 and args.task == "cnndm"
    clean = extra("old_runs", "--legacy-data").clean_article if is_old else functools.partial(clean_text, args.task)
    if args.chat:
        tokens, whole, details = extra("chat").fit(codec, value, sampled, clean, vars(args))
    else:
        whole = list(sampled) if sampled and codec.decode(sampled) == value else to_tokens(codec, value, clean)
        tokens, details = fit_query(whole, args.query_length, codec.start, codec.end, labelled), {}
    query = as_query(tokens, whole if data_version(args) > 1 else tokens)
    vars(query).update(details)
    return query


def make_response(args: Args, codec: Codec, value: Any, continues: bool) -> list[int]:
    """With --stop-at-eos it ends as a sampled one does, because that is where the reward model is read."""
    tokens = to_tokens(codec, value)
    if args.chat or (continues and codec.marks_text_start):
        text = value[:150_000] if isinstance(value, str) else codec.decode(tokens)
        tokens = codec.encode_continuation(extra("chat").answer(codec, text, vars(args)) if args.chat else text)
    is_open = tokens and codec.eos is not None and tokens[-1] not in spellings(codec.eos)
    return tokens + spellings(codec.eos)[:1] if is_open else tokens


def parse_label(args: Args, codec: Codec, row: Row, cut: Counter[str]) -> Label | str:
    """A label, or the reason to skip the row. `cut` counts what was too long, and keeps the greatest lengths."""
    kind, names = "best", [f"sample{i}" for i in range(len(row)) if f"sample{i}" in row]
    if "chosen" in row and "rejected" in row:
        names, row = ["chosen", "rejected"], row | {"best": 0}
    elif "best" not in row or len(names) < 2:
        kind, names = ("difference", names) if len(names) == 2 else ("score", ["sample" if "sample" in row else "text"])
    prompt = next((name for name in QUERY_FIELDS if row.get(name) is not None and name not in names), "")
    value, texts = row.get(prompt, ""), [row.get(name) for name in names]
    columns = {name: row[name] for name in row if name not in (prompt, kind, *names, "sampled_tokens", "query_hash")}
    # Perhaps the prompt has another name, the responses repeat it, or they are "A" and "B" and point at other columns.
    is_known = row.keys() >= {kind, *names} and (prompt or (kind == "score" and str not in map(type, columns.values())))
    echo = all(isinstance(text, str) and text.startswith(str(value or None)) for text in texts)
    if not is_known or echo or all(any(key.lower().endswith(f"{x or None}".lower()) for key in columns) for x in texts):
        extra("layouts", f"a row with the fields {list(row)[:10]}, in another layout than ours,")
    if row[kind] is None or not str(row[kind]).strip():
        return "without a winner or score"
    require(math.isfinite(target := float(row[kind])), f"{kind} is {target}")
    require(kind != "best" or target in range(len(names)), f"best is {target:g}. If it counts from 1, subtract 1")

    no_prompt = kind == "score" and not str(value).strip() and data_version(args) > 1
    sampled, *responses = row.get("sampled_tokens") or [[]]  # our labels.jsonl has them, as text can be ambiguous
    if list(map(codec.response_text, responses)) != texts:
        sampled, responses = [], [make_response(args, codec, text, continues=not no_prompt) for text in texts]
    query = as_query([], responses[0]) if no_prompt else make_query(args, codec, value, True, sampled)
    query.origins = [int(row["query_hash"], 16)] if row.get("query_hash") else query.origins
    if not (query or no_prompt) or not all(responses):
        return "empty query or response"
    room = args.response_length + args.query_length * no_prompt  # such a text stands for a query and its response
    cut.update(queries=0 < len(query) < query.whole_length, responses=sum(len(x) > room for x in responses))
    cut |= Counter({"longest query": query.whole_length, "longest response": max(map(len, responses))})
    kept: list[Tokens] = [array("i", response[:room]) for response in responses]  # a ninth of a list's memory
    if len(kept) > 1 and all(response == kept[0] for response in kept):
        return "responses equal within --response-length"
    return Label(kind, query, kept, target, columns)


def names_of(query: Tokens) -> list[Any]:
    """Its tokens and its origins. Two queries that share one of these are the same, however each was cut."""
    origins = getattr(query, "origins", None) or as_query(query, query).origins
    return [tuple(query) or origins[0], *origins]


def held_out_queries(args: Args, queries: Iterable[Tokens], labels: Labels | None = None) -> set[Any]:
    """By a hash of the uncut text, so that every stage, seed and length agrees; or on its label's side. Never all."""
    groups = [(True, labels.held_out), (False, labels.trained)] if labels and data_version(args) > 1 else []
    sides = {name: side for side, group in groups for label in group for name in names_of(label.query)}
    origins: dict[Any, list[int]] = {}
    for key, *hashes in map(names_of, queries):
        origins.setdefault(key, []).extend(hashes)
    given = {key: [sides[name] for name in (key, *origins[key]) if name in sides] for key in origins}
    held_out = {key for key in origins if all(given[key] or [origins[key][0] < args.held_out_fraction * 2**64])}
    return set() if len(held_out) == len(origins) else held_out


def read_labels(args: Args, codec: Codec, rows: Rows, held_out: Any = None, digest: Any = None) -> Labels:
    """`held_out` has the names of the held-out queries, where they have been chosen already."""
    labels, skipped, cut = list[Label](), Counter[str](), Counter[str]()
    for where, row in own_rows(args, codec, rows, digest or hashlib.sha256(), labelled=True):
        with blame(where):
            if isinstance(label := parse_label(args, codec, row, cut), str):
                skipped[label] += 1
                continue
            labels.append(label)
            is_alike = (label.kind, len(label.responses)) == (labels[0].kind, len(labels[0].responses))
            require(is_alike, "its label type or number of samples differs from the first row's")
    if advice := extra("advice"):
        advice.on_labels(vars(args), codec, labels, skipped, cut)
    require(labels, f"none of {skipped.total()} labels is usable: {dict(skipped)}")
    if held_out is None or not any(held_out.isdisjoint(names_of(label.query)) for label in labels):
        held_out = held_out_queries(args, (label.query for label in labels))
    trained = [label for label in labels if held_out.isdisjoint(names_of(label.query))]
    skipped += Counter({"beyond --num-labels": len(trained) - args.num_labels})
    result = Labels(trained[: args.num_labels], [x for x in labels if held_out & {*names_of(x.query)}], skipped)
    report = "Labels: {read} read, {trained} to train on, {held_out} held out by query, {skipped} skipped"
    say(report.format(**result.counts()) + "".join(f"; {count} {reason}" for reason, count in skipped.items()) + ".")
    say(f"Cut to --query-length: {cut['queries']} queries. Cut to --response-length: {cut['responses']} responses.")
    return result


def read_queries(args: Args, codec: Codec, source: str, digest: Any = None) -> list[Tokens]:
    rows = split_books(args, source_rows(args, source, prose=True))
    if reading := extra("reading"):
        rows = reading.cached_windows(rows, source, vars(args))
    wanted = [name for f in user_functions(args).values() for name in list(inspect.signature(f).parameters)[2:]]
    lengths, queries = [], dict[Any, Query]()
    for where, row in own_rows(args, codec, rows, digest or hashlib.sha256(), labelled=False):
        with blame(where):
            query = make_query(args, codec, next((row[name] for name in QUERY_FIELDS if row.get(name)), ""), False)
        query.columns = {name: row[name] for name in wanted if name in row}
        lengths.append((len(query), query.whole_length))
        if query and (kept := queries.setdefault((query.tobytes(), repr(query.columns)), query)) is not query:
            kept.origins += query.origins
        if len(queries) == args.max_queries:
            break
    unusable, cut = sum(length == 0 for length, _ in lengths), sum(0 < length < whole for length, whole in lengths)
    report = f"{len(lengths)} read, {cut} cut, {len(lengths) - unusable - len(queries)} repeats and {unusable} skipped"
    require(queries, f"no usable query: {report} as empty, or without --start-text, --end-text or a field `query`")
    say(f"Queries: {len(queries)} kept; {report} as empty or without --start-text or --end-text.")
    if advice := extra("advice"):
        advice.on_queries(vars(args), codec, list(queries.values()), lengths)
    return list(queries.values())


# --- Models -----------------------------------------------------------------------------------------------------------


def mixed_precision() -> str:
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # set by the launcher's --mixed_precision


def autocast(enabled: bool = True, device: str = "") -> torch.autocast:
    dtype = torch.float16 if mixed_precision() == "fp16" else torch.bfloat16
    return torch.autocast(device or PartialState().device.type, dtype, enabled=enabled and mixed_precision() != "no")


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    with autocast(False, device.type), ExitStack() as undo:
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")  # no TF32
        yield


class Fp32Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        with true_fp32(inputs.device):  # for every head: GPT-2's logits are near -100, where bf16 has steps of 0.5
            return super().forward(inputs.to(self.weight.dtype))


def home_of(name: str, file: str = "config.json") -> str:
    is_adapter = transformers.utils.find_adapter_config_file(name)  # then the file may be that of its base model
    return extra("adapters", "a peft adapter").home_of(name, file) if is_adapter else name


def load_tokenizer(name: str) -> Any:
    loaded = transformers.AutoTokenizer.from_pretrained(home_of(name, "tokenizer_config.json"), trust_remote_code=False)
    loaded.truncation_side = "left"  # a text that is too long for a classifier keeps its response
    require(len(loaded) > len(loaded.all_special_ids) + 1, "it has no tokenizer. Save one with its save_pretrained")
    return loaded


def classifier_class(config: Any) -> Any:
    known = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    return known or extra("families", f"a reward model of the family {config.model_type}").classifier_class(config)


def load_pretrained(auto_class: Any, name: str) -> Any:
    """In fp32, without dropout, pickles or remote code, with no weight left at random and any adapter merged in."""
    config = transformers.AutoConfig.from_pretrained(home_of(name), trust_remote_code=False)
    kind = classifier_class(config) if auto_class is transformers.AutoModelForSequenceClassification else auto_class
    is_adapter = transformers.utils.find_adapter_config_file(name)
    load = functools.partial(extra("adapters").load_merged, kind) if is_adapter else kind.from_pretrained
    options = dict(dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True)
    with patch_environment(DISABLE_SAFETENSORS_CONVERSION="true"):  # which opens a pull request
        model, info = load(name, config=config, **options)
    require(not info["missing_keys"], f"it has no weights for {min(info['missing_keys'], default='')}")
    if type(layer := model.get_output_embeddings()) is nn.Linear:
        head = Fp32Linear(layer.in_features, layer.out_features, device="meta")
        head.weight, head.bias = layer.weight, layer.bias
        model.set_output_embeddings(head)
    model.to(PartialState().device).eval()
    return layers.sped_up(model) if (layers := extra("layers")) else model


def clone(model: Any) -> Any:
    """A copy whose frozen weights use the original's memory. A plain deep copy would first duplicate them."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in frozen})


def fingerprint(model: nn.Module) -> list[tuple[int, float]]:
    return [(int(x.data.view(torch.int32).sum(dtype=torch.int32)), x.data.sum().item()) for x in model.parameters()]


def call_plainly(model: Any, tokens: Tensor, new: int | None = None, **options: Any) -> Any:
    """The model's own forward pass: on all tokens, or with a cache on the `new` last. It gets the options it names."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # a PeftModel's, adapters and all
    real, start = tokens != PAD, -(new or 0)
    options = {"position_ids": (real.cumsum(1) - 1).clamp(min=0)[:, start:], "use_cache": False} | options
    accepted = {name: options[name] for name in options.keys() & inspect.signature(model.forward).parameters}
    with autocast(device=tokens.device.type):
        return model(input_ids=tokens[:, start:].clamp(min=0), attention_mask=real.long(), **accepted)


class Body(nn.Module):
    """A transformer without its output layer. --trainable-layers freezes all but its top blocks."""

    def __init__(self, model: Any, trainable_layers: int | None, length: int | None = None) -> None:
        super().__init__()
        self.model, config = model.eval(), model.config.get_text_config()
        limit, count = getattr(config, "max_position_embeddings", math.inf), getattr(config, "num_hidden_layers", 0)
        require((length or 0) <= limit, f"--query-length and --response-length exceed its {limit} positions")
        blocks = next((x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == count), nn.ModuleList())
        require((trainable_layers or 0) <= len(blocks), f"--trainable-layers exceeds its {len(blocks)} blocks")
        self.top_blocks = nn.ModuleList(list(blocks)[-(trainable_layers or 0) :])
        for weight in set(model.parameters()) - set(self.top_blocks.parameters()) if trainable_layers else ():
            weight.requires_grad_(False)
        model.get_input_embeddings().padding_idx = None  # the pad id is often end-of-text, which must be trained
        self.width: int = model(input_ids=pad([[1]]).to(model.device)).last_hidden_state.shape[-1]
        shortcuts = extra("shortcuts")
        self.shortcuts = shortcuts and shortcuts.install(model, blocks, len(blocks) - len(self.top_blocks))

    def forward(self, tokens: Tensor, last: int, trunk: Tensor | None = None) -> Tensor:
        with self.shortcuts.reusing(trunk, last) if self.shortcuts else nullcontext():
            return call_plainly(self.model, tokens).last_hidden_state[:, -last:].float()  # (B, last, H)

    def last_states(self, tokens: Tensor, count: int, length: int, trunk: Tensor | None = None) -> Tensor:
        """(B, N, H) the state at each response's last token. A row is a query, then `count` responses of `length`."""
        queries, responses = tokens[:, : -count * length], tokens[:, -count * length :].reshape(-1, length)
        hidden = self(torch.cat([queries.repeat_interleave(count, 0), responses], 1), length, trunk)
        return hidden[range(len(hidden)), (responses != PAD).sum(1) - 1].unflatten(0, (-1, count))


class LanguageModel(nn.Module):
    def __init__(self, model: Any, trainable_layers: int | None, temperature: float, length: int | None = None) -> None:
        super().__init__()
        self.model, self.body, self.temperature = model, Body(model.base_model, trainable_layers, length), temperature
        self.as_loaded = fingerprint(model)
        for weight in set(model.parameters()) - set(self.body.parameters()) if trainable_layers else ():
            weight.requires_grad_(False)
        keywords = inspect.signature(model.forward).parameters  # the cache's differs among families and versions
        self.cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in keywords), "")
        # Refuse a model that we would get wrong, and do without a cache that gives other outputs.
        tokens = pad([[1, 5, 2, 7, 3, 9, 4], [1, 5, 2, 7]], left=True).to(model.device)
        with torch.no_grad(), patch_environment(ACCELERATE_MIXED_PRECISION="no"), true_fp32(model.device):
            truth, works = self.predict(tokens[:1], 4)[1][0, 0], False  # the state after the fourth token
            error = self.predict(tokens, 1)[1][1, 0].dist(truth) / truth.norm()
            require(error < 5e-3, "its output for a token depends on padding or on later tokens")
            with suppress(Exception):
                (cache := self.predict(tokens[:, :-1], 1, cache=None)[2]).reorder_cache(tokens.new_tensor([1]))
                works = self.predict(tokens[1:], 1, cache=cache)[1][0, 0].dist(truth) / truth.norm() < 1e-3
        self.cache_name = self.cache_name if works else ""

    def predict(self, tokens: Tensor, last: int, temperature: float | None = None, **cached: Any) -> tuple[Any, ...]:
        """What follows each of the `last` tokens: (B, last, V) log-probabilities, the states behind them, the cache."""
        options = {"use_cache": bool(cached and self.cache_name), self.cache_name: (cache := cached.get("cache"))}
        states: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            output = call_plainly(self.model, tokens, None if cache is None else last, logits_to_keep=last, **options)
        logits = output.logits[:, output.logits.shape[1] - last :].float() / (temperature or self.temperature)
        return logits.log_softmax(-1), states[0][:, -last:].float(), output.get(self.cache_name)

    def forward(
        self, tokens: Tensor, length: int, trunk: Tensor | None = None, temperature: float | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For the last `length` tokens: their log-probabilities, the distributions, and the states behind them."""
        with self.body.shortcuts.reusing(trunk, length, predicting=True) if self.body.shortcuts else nullcontext():
            distributions, hidden, _ = self.predict(tokens[:, :-1], length, temperature=temperature)
        logprobs = distributions.gather(2, tokens[:, -length:, None].clamp(min=0))[..., 0]
        return logprobs.masked_fill(tokens[:, -length:] == PAD, 0), distributions, hidden


def micro_batches(
    tokens: Tensor, size: int, trunk: Tensor | None = None, among: Tensor | None = None, trim: bool = True
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """This process's rows, their tokens and their trunk, grouped by length so that little is padding."""
    rows = torch.arange(len(tokens), device=tokens.device)[PartialState().process_index :: PartialState().num_processes]
    rows = rows if among is None else rows[torch.isin(rows, among)]
    padding, order = (tokens[rows] != PAD).int().argmax(1).sort(stable=True)
    for group, skip in zip(rows[order].split(size), (padding[::size] * trim).tolist(), strict=False):
        yield group, tokens[group, skip:], None if trunk is None else trunk[group, skip:]


# --- Sampling ---------------------------------------------------------------------------------------------------------


def draw(seed: int, purpose: str, episodes: range, pool: Sequence[Tokens], length: int) -> tuple[list[Tokens], Tensor]:
    """Each episode's query, and two uniform numbers in (0, 1] for each of its tokens."""
    generators = [rng(seed, purpose, episode) for episode in episodes]
    queries = [pool[int(generator.integers(len(pool)))] for generator in generators]
    uniforms = np.stack([1 - generator.random((length, 2), np.float32) for generator in generators])
    return queries, torch.from_numpy(uniforms).to(PartialState().device)  # (B, R, 2)


def draw_batch(args: Args, pool: Sequence[Tokens], update: int, group_size: int = 1) -> tuple[list[Tokens], Tensor]:
    """The draws of one update. Each `group_size` episodes in a row share a query."""
    episodes = range(update * args.batch_size, (update + 1) * args.batch_size)
    queries, uniforms = draw(args.seed, "episode", episodes, pool, args.response_length)
    return [queries[row - row % group_size] for row in range(len(queries))], uniforms


def pick(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a group of 256 tokens, then a token in it. In one CDF over all V, rounding would often change the draw."""
    groups = F.pad(probs, (0, -probs.shape[1] % 256)).view(len(probs), -1, 256)
    cdf = groups.sum(-1).cumsum(-1)
    group = (cdf < uniforms[:, :1] * cdf[:, -1:]).sum(-1)
    cdf = groups[range(len(groups)), group].cumsum(-1)
    return 256 * group + (cdf < uniforms[:, 1:] * cdf[:, -1:]).sum(-1)


@torch.no_grad()
def sample(
    args: Args, codec: Codec, model: LanguageModel, queries: Sequence[Tokens], uniforms: Tensor, compiled: bool = False
) -> Episodes:
    """A response to each query, of as many tokens as `uniforms` has, or with --stop-at-eos up to its end."""
    (count, length, _), shortcuts = uniforms.shape, model.body.shortcuts
    prompts = pad([[*codec.prefix, *query, *codec.suffix] for query in queries], left=True)  # (B, P)
    responses, logprobs = prompts.new_zeros(count, length), uniforms.new_zeros(count, length)
    hidden = uniforms.new_zeros(count, length, model.body.width)
    trunk = shortcuts and shortcuts.empty_trunk(count, prompts.shape[1] + length)
    longest = len(codec.prefix) + args.query_length + len(codec.suffix) + length
    with autocast(), extra("compiling", "--compile").decoding(model.body.model, longest) if compiled else nullcontext():
        for rows, tokens, _ in micro_batches(prompts, 8 * args.rows_per_pass):
            cache = None
            for t in range(length):
                distribution, states, cache = model.predict(tokens, 1, cache=cache)
                token = next_token(sampling_logprobs(args, distribution[:, 0]), uniforms[rows, t])
                responses[rows, t], hidden[rows, t] = token, states[:, 0]
                logprobs[rows, t] = distribution[range(len(rows)), 0, token]
                tokens = torch.cat([tokens, token[:, None]], 1)
                if trunk is not None:
                    shortcuts.keep(trunk, rows, tokens, cache, end=prompts.shape[1] + t)
                if codec.eos is not None and not (going := truncate(token[:, None], codec.eos, 0)[1]).all():
                    rows, tokens = rows[going], tokens[going]  # drop those that have ended
                    if not len(rows):
                        break
                    if cache is not None:
                        cache.reorder_cache(going.nonzero()[:, 0])
    sum_over_processes(responses, logprobs)
    responses, _ = truncate(responses, codec.eos, 0)
    tokens = torch.cat([prompts, responses], 1)
    return Episodes(pad(queries, left=True), tokens, responses, logprobs, hidden, trunk, queries)


@torch.no_grad()
def policy_outputs(args: Args, policy: LanguageModel, episodes: Episodes) -> tuple[Tensor, Tensor]:
    """In mixed precision, the decode kernels round differently from training's, and the first ratio would not be 1."""
    if mixed_precision() == "no":
        return episodes.logprobs.clone(), episodes.hidden
    return logprobs_under(args, policy, episodes)


def logprobs_under(args: Args, model: LanguageModel, episodes: Episodes) -> tuple[Tensor, Tensor]:
    logprobs, hidden = torch.zeros_like(episodes.logprobs), torch.zeros_like(episodes.hidden)
    for rows, tokens, trunk in micro_batches(episodes.tokens, args.rows_per_pass, episodes.trunk):
        logprobs[rows], _, hidden[rows] = model(tokens, logprobs.shape[1], trunk)
    sum_over_processes(logprobs)
    return logprobs, hidden


def write_queries(args: Args, codec: Codec, base: LanguageModel) -> list[Tokens]:
    """The base model's continuations of OPENINGS. They ignore the seed, so that runs share their held-out queries."""
    openings = [codec.encode(text)[: args.query_length] for text in OPENINGS.split("|")]
    episodes, written, writer = range(min(args.max_queries, WRITTEN_QUERIES)), [], copy.copy(base)
    writer.temperature = 0.9  # colder text is mostly repeats
    for start in progress(episodes[::128], "Writing queries"):
        starts, uniforms = draw(0, "query", episodes[start : start + 128], openings, args.query_length)
        uniforms = uniforms[:, : max(1, args.query_length - min(map(len, openings)))]
        for tokens in sample(args, Codec(codec.tokenizer), writer, starts, uniforms).tokens.tolist():
            words = codec.decode(tokens).partition(codec.tokenizer.eos_token or "\0")[0].split()
            written.append(tuple(codec.encode(" ".join(words))[: args.query_length]))
    kept: list[Tokens] = [tokens for tokens in dict.fromkeys(written) if len(tokens) >= 0.75 * args.query_length]
    require(kept, f"{args.base_model} wrote no usable query. Give --queries FILE.")
    asked = ([{"role": "user", "content": codec.decode(tokens)}] for tokens in kept)
    return [make_query(args, codec, messages, labelled=False) for messages in asked] if args.chat else kept


# --- Scoring ----------------------------------------------------------------------------------------------------------

Scorer = nn.Module | Callable[[list[str], list[str]], list[float]]  # a module has RewardModel's forward
BLANK_LOG_ODDS = -10.0  # a sentiment classifier finds a run of line breaks positive


def is_blank(text: str) -> bool:
    return not any(character.isalnum() for character in re.sub(r"<\|\w+\|>|</?s>|<eos>", "", text))


def load_function(spec: str) -> Callable[..., Any]:
    """Under its file's name if that is free, and with its folder on the path, for siblings and for a process pool."""
    with blame(f"cannot load {spec}", remedy="Give FILE.py:NAME."):
        path, name = Path(spec.rpartition(":")[0]).expanduser().resolve(), spec.rpartition(":")[2]
        is_taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
        found: Any = importlib.util.spec_from_file_location(f"file_{abs(hash(path))}" if is_taken else path.stem, path)
        if found.name not in sys.modules:
            sys.path.insert(0, str(path.parent))
            sys.modules[found.name] = importlib.util.module_from_spec(found)
            exec(found.loader.source_to_code(path.read_bytes(), path), vars(sys.modules[found.name]))  # no stale .pyc
        require(callable(getattr(sys.modules[found.name], name, None)), f"{path.name} defines no function {name!r}")
    return getattr(sys.modules[found.name], name)


def user_functions(args: Args) -> dict[str, Callable[..., Any]]:
    return {name: load_function(spec) for name in SOURCES if ".py:" in (spec := vars(args)[name] or "")}


@dataclass
class FunctionScorer:
    """A user's function, which gets the whole batch. It returns numbers, or named parts, which are added up."""

    spec: str
    function: Callable[..., Any]
    role: str = "score"  # under which its parts are logged

    def __call__(self, queries: list[str], responses: list[str]) -> list[float]:
        return np.sum(list(on_main(self.parts, queries, responses, ()).values()), 0).tolist()

    def parts(self, queries: list[str], responses: list[str], sources: Sequence[Tokens]) -> dict[str, list[float]]:
        with blame(f"{self.spec} failed", remedy="It must return a number for each response."):
            rows = [getattr(source, "columns", {}) for source in sources]
            names = set().union(*rows) & set(list(inspect.signature(self.function).parameters)[2:])
            columns = copy.deepcopy({name: [row.get(name) for row in rows] for name in names})
            result = self.function(list(queries), list(responses), **columns)
            if isinstance(result, list) and result and all(isinstance(entry, dict) for entry in result):
                result = {name: [entry.get(name) for entry in result] for name in set().union(*result)}
            parts = result if isinstance(result, dict) and result else {"": result}
            lists = {name: part.tolist() if isinstance(part, Tensor) else list(part) for name, part in parts.items()}
            for scores in lists.values():
                require(len(scores) == len(responses), f"it gave no list of length {len(responses)}: {result!r:.60}")
                for value, text in zip(scores, responses, strict=True):
                    is_number = isinstance(value, int | float | np.number | np.bool_) and math.isfinite(value)
                    require(is_number, f"it returned {value!r}, not a finite number, for the response {text!r}")
        return {str(name): list(map(float, lists[name])) for name in sorted(lists, key=str)}


@dataclass
class Classifier:
    """A sequence classifier, which reads text: its one output, or the log odds of the second of two."""

    args: Args
    model: Any
    tokenizer: Any
    form: str | None = None  # that of --reward-format or --judge-format

    def encode(self, query: str, response: str, source: Any = None) -> list[int]:
        args, tokenizer, config = self.args, self.tokenizer, self.model.config
        text, add_special = query + response, not hasattr(config, "trained_for")  # ours reads only what was sampled
        if self.form or args.chat or (text.startswith(str(tokenizer.bos_token)) if add_special else args.stop_at_eos):
            formats = extra("scorer_formats", "a classifier that reads more than query and response")
            text, add_special = formats.text_for(tokenizer, config, query, response, source, self.form, vars(args))
        positions = getattr(config, "max_position_embeddings", 0) - 2 * ("roberta" in config.model_type)
        limit = min(tokenizer.model_max_length, positions if positions > 0 else 100_000)
        return tokenizer.encode(text, truncation=True, max_length=limit, add_special_tokens=add_special)

    @torch.no_grad()
    def __call__(self, queries: list[str], responses: list[str], sources: Sequence[Tokens] = ()) -> list[float]:
        config, tokens = self.model.config, pad(list(map(self.encode, queries, responses, sources or queries)))
        scores = torch.zeros(len(tokens), device=tokens.device)
        can_pad = config.pad_token_id is not None and config.pad_token_id == self.tokenizer.pad_token_id
        for rows, part, _ in micro_batches(tokens, self.args.rows_per_pass if can_pad else 1):
            real = (part := part[:, (part != PAD).any(0)]) != PAD
            logits = self.model(input_ids=part.where(real, config.pad_token_id or 0), attention_mask=real.long()).logits
            scores[rows] = logits[:, 0] if config.num_labels == 1 else logits[:, 1] - logits[:, 0]
        sum_over_processes(scores)
        scores[[config.num_labels == 2 and is_blank(text) for text in responses]] = BLANK_LOG_ODDS
        return (scores + getattr(config, "score_offset", 0.0)).tolist()


def load_scorer(args: Args, codec: Codec, base: LanguageModel, flag: str, spec: str) -> Scorer:
    if spec in BUILT_IN_JUDGES or ".py:" in spec:
        role = "judge" if flag == "--judge" else "score"
        return FunctionScorer(spec, BUILT_IN_JUDGES.get(spec) or load_function(spec), role)
    with blame(f"cannot load {flag} {spec}", remedy="Give a saved reward model, a classifier or FILE.py:NAME."):
        spec = str(Path(spec, "reward_model")) if Path(spec, "reward_model").is_dir() else spec
        model, tokenizer = load_pretrained(transformers.AutoModelForSequenceClassification, spec), load_tokenizer(spec)
        config, scorer = model.config, Classifier(args, model, tokenizer, vars(args).get(f"{flag[2:]}_format"))
        require(config.num_labels <= 2, f"it has {config.num_labels} outputs; a scorer needs one or two")
        if advice := extra("advice"):
            advice.on_classifier(flag, scorer, codec, vars(args))
        if not hasattr(config, "trained_for") or codec.tokenizer.get_vocab().items() - tokenizer.get_vocab().items():
            return scorer
        # One of ours, with the policy's vocabulary, reads the sampled tokens themselves.
        embedding, layers = model.get_input_embeddings(), min(args.trainable_layers or 0, config.num_hidden_layers)
        embedding.weight = nn.Parameter(embedding.weight[: len(base.model.get_input_embeddings().weight)])  # no pad
        ours = RewardModel(Body(model.base_model, layers or None, args.query_length + args.response_length), rng(0, ""))
    ours.head.weight.data, ours.bias.data = model.score.weight.data, ours.bias.data + config.score_offset
    return ours


@torch.no_grad()
def score(args: Args, codec: Codec, scorer: Scorer, episodes: Episodes, responses: Tensor) -> Tensor:
    """(B,) scores of the bare queries with `responses`, which are the episodes' own, perhaps truncated."""
    scores, tokens = episodes.logprobs.new_zeros(len(responses)), torch.cat([episodes.queries, responses], 1)
    if isinstance(scorer, nn.Module):
        for rows, part, trunk in micro_batches(tokens, args.rows_per_pass, episodes.trunk):
            scores[rows] = scorer(part, 1, responses.shape[1], trunk)[:, 0]
        sum_over_processes(scores)
        return scores
    queries = list(map(codec.query_text, episodes.sources or episodes.queries.tolist()))
    texts = list(map(codec.response_text, responses.tolist()))
    if isinstance(scorer, FunctionScorer):
        parts = on_main(scorer.parts, queries, texts, episodes.sources)
        episodes.notes |= {f"{scorer.role}/{name}": float(np.mean(part)) for name, part in parts.items() if name}
        return scores.new_tensor(list(parts.values())).sum(0)
    return scores.new_tensor(scorer(queries, texts, *[episodes.sources] if isinstance(scorer, Classifier) else []))


def label_rewards(args: Args, model: nn.Module, labels: Sequence[Label]) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's rows and their (B, N) rewards, by micro-batch."""
    responses, count = pad([response for label in labels for response in label.responses]), len(labels[0].responses)
    tokens = torch.cat([pad([label.query for label in labels], left=True), responses.view(len(labels), -1)], 1)
    for rows, part, _ in accumulate(model, micro_batches(tokens, math.ceil(args.rows_per_pass / count))):
        yield rows, model(part, count, responses.shape[1])


def agreement(kind: str, rewards: Tensor, targets: Tensor) -> Tensor:
    """Per label, 1 if the preferred response has the highest reward. A tie scores chance."""
    tops = (rewards >= rewards.amax(1, keepdim=True) - 1e-5).float()
    correct = tops[range(len(tops)), (targets if kind == "best" else targets > 0).long()] / tops.sum(1)
    return correct if kind == "best" else correct.masked_fill(targets == 0, 0.5)


@torch.no_grad()
def evaluate_reward_model(args: Args, model: Scorer, labels: list[Label]) -> dict[str, float]:
    if not labels or not isinstance(model, nn.Module):
        return {}
    kind, targets = labels[0].kind, torch.tensor([float(x.target) for x in labels], device=PartialState().device)
    lengths = targets.new_tensor([[len(response) for response in label.responses] for label in labels])  # (B, N)
    rewards = torch.zeros_like(lengths)
    for rows, part in label_rewards(args, model, labels):
        rewards[rows] = part
    sum_over_processes(rewards)
    results = {"loss": label_loss(kind, rewards, targets).mean().item()}
    for prefix, outputs in {"": rewards, "length_": lengths}.items() if kind != "best" else ():
        pairs = torch.stack([outputs[:, 0] if kind == "score" else outputs[:, 1] - outputs[:, 0], targets])
        ranks = sum(torch.searchsorted(pairs.sort().values, pairs, side=side) for side in ("left", "right"))
        for name, (x, y) in ("correlation", pairs), ("rank_correlation", torch.as_tensor(ranks).float()):
            results[prefix + name] = F.cosine_similarity(x - x.mean(), y - y.mean(), dim=0).item()
    if kind != "score":  # the 95% interval counts each query once, and is at least Wilson's for equal answers
        correct = agreement(kind, rewards, targets).cpu().numpy()
        errors = np.bincount(np.unique_inverse([hash(tuple(x.query)) for x in labels])[1], correct - correct.mean())
        interval = max(1.96 * math.hypot(*errors) / len(labels), 1.96**2 / (len(errors) + 1.96**2), len(errors) == 1)
        results |= {"accuracy": float(correct.mean()), "accuracy_interval": round(float(interval), 6)}
        results |= {"chance": 1 / lengths.shape[1], "longer_wins": agreement(kind, lengths, targets).mean().item()}
    return results


# --- Optimizer steps --------------------------------------------------------------------------------------------------


@functools.cache
def accelerator() -> Accelerator:
    # Looking for unused weights also keeps DDP from rebuilding its buckets, which would change how a resume rounds.
    options = dict(find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True)
    ddp, device = accelerate.DistributedDataParallelKwargs(**options), PartialState().device
    made = Accelerator(cpu=device.type == "cpu", kwargs_handlers=[ddp])
    if mixed_precision() == "fp16":
        made.scaler = made.scaler or torch.amp.GradScaler(device.type)  # accelerate makes none for a CPU
        made.scaler.scale(torch.zeros((), device=device))  # starts it, also on a process that gets no rows
    return made


def sum_gradients(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    vars(accelerator()).setdefault("summed", set()).update(bucket.parameters())  # so that adam_step does not
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda future: future.value()[0])


def prepare(model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[nn.Module, Any]:
    """accelerator.prepare, with a sum for DDP's mean: each loss is already divided by the whole minibatch's size."""
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data = weight.data.clone()  # one that was unfrozen after `clone` still lies in the base model's memory
    model, optimizer = accelerator().prepare(model, optimizer)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model.register_comm_hook(None, sum_gradients)
    return model, optimizer


def accumulate(model: nn.Module, batches: Iterable[Item]) -> Iterator[Item]:
    """All but the last micro-batch go under no_sync. If a process has none, all do, and adam_step does the summing."""
    batches, is_ddp = list(batches), isinstance(model, nn.parallel.DistributedDataParallel)
    someone_is_idle = is_ddp and any(gather_object([not batches]))
    for number, batch in enumerate(batches, 1):
        with accelerator().no_sync(model) if is_ddp and (number < len(batches) or someone_is_idle) else nullcontext():
            yield batch


def adam_step(optimizer: torch.optim.Optimizer, lr: float, max_grad_norm: float | None = None) -> float:
    """One step of any optimizer, on the gradient summed over micro-batches and processes. Returns its norm."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    for weight in weights:  # one may be unused on this process, though not on another
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    summed = vars(accelerator()).pop("summed", ())
    sum_over_processes(*(weight.grad for weight in weights if weight not in summed))
    if scaler := getattr(optimizer, "scaler", None):
        scaler.unscale_(optimizer.optimizer)  # type: ignore[attr-defined]
    require(scaler or mixed_precision() != "fp16", "fp16 scales the loss, so the optimizer must go through prepare()")
    norm, may_skip = nn.utils.get_total_norm([weight.grad for weight in weights]), scaler and scaler.get_scale() > 1
    require(norm.isfinite() or may_skip, "the loss or its gradient is not finite. Try a lower learning rate")
    if max_grad_norm is not None:
        nn.utils.clip_grads_with_norm_(weights, max_grad_norm, norm)
    for group in optimizer.param_groups:
        group["lr"] = lr * group.setdefault("lr_ratio", group["lr"] / x if (x := optimizer.defaults["lr"]) else 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.nan_to_num(0, 0).item()


class Totals(list[dict[str, Tensor]]):
    def add(self, terms: dict[str, Tensor]) -> None:
        self.append({name: term.detach() for name, term in terms.items()})

    def over_processes(self) -> dict[str, float]:
        shares = gather_object([{name: term.item() for name, term in terms.items()} for terms in self])
        return {name: sum(share.get(name, 0.0) for share in shares) for name in itertools.chain(*shares)}


def moments(name: str, values: Tensor) -> dict[str, float]:
    return {f"{name}/mean": values.mean().item(), f"{name}/var": values.var(correction=0).item()}


# --- The run's files --------------------------------------------------------------------------------------------------

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "reward_metrics.jsonl", "samples.jsonl", "eval_metrics.jsonl")
RESULTS = ("args.json", "labels.jsonl", "summary.json", "checkpoints", "reward_model", "policy", "adapter", *LOGS)
FREE_ON_RESUME = "output_dir resume save_interval micro_batch_size threads compile dry_run track wandb_project exp_name"
FREE_ON_RESUME += " encoding eval_interval"  # these settings change no result


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    failure = blame(f"cannot write {path}", remedy="If the disk is full, make room and pass --resume.")
    path.parent.mkdir(exist_ok=True)
    with failure, tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as folder:
        yield Path(folder, path.name)  # the file or folder is written here, and renamed once it is whole
        for written in filter(Path.is_file, Path(folder).rglob("*")):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        if path.is_dir():
            path.rename(Path(folder, "old"))
        Path(folder, path.name).replace(path)


def write_json(path: Path, content: Row) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, default=str) + "\n")


def check_folder(args: Args, folder: Path, facts: Row) -> Row | None:
    """Refuse a folder that this run may not use. Returns the args.json of the run to continue, if there is one."""
    if not any((folder / name).exists() for name in (*RESULTS, "best_policy", "curves.png")):
        return None
    require(args.resume, f"{folder} already holds a run. Pass --resume to continue it, or choose another --output-dir.")
    with blame(f"cannot resume {folder}", remedy="Undo that, or choose another --output-dir."):
        saved = json.loads((folder / "args.json").read_bytes())
        saved = saved if "inherited" in saved else extra("old_runs", "a run of an earlier release").upgraded(saved)
        require(saved["format_version"] == FORMAT_VERSION, f"its format is not {FORMAT_VERSION}")
        require(saved["stage"] == STAGE, f"it holds a {saved['stage']} run, for a train_{saved['stage']} script")
        old = {entry.name: entry.default for entry in fields(args)} | saved  # a new setting was at its default
        old, new = json.loads(json.dumps([old, asdict(args) | facts], default=str))
        same = [*FREE_ON_RESUME.split(), *saved["inherited"], *(x for x in ("labels", "queries") if old[x] and new[x])]
        same += records.same_places(old, new, SOURCES) if (records := extra("records")) else []
        changed = [name for name in new if name not in same and old.get(name) != new[name]]
        changes = "; ".join(f"--{x.replace('_', '-')} was {old.get(x)!r}, now {new[x]!r}" for x in changed)
        require(not changes, re.sub(r"(--\w+)-digest", r"the data of \1", changes).replace("--algo", "the algo"))
    return saved


def read_checkpoint(path: Path, mmap: bool = False) -> Row:
    """Tensors, plain Python values and NumPy's numbers. Nothing in the file is run."""
    allowed: list[Any] = [np.float64(0).__reduce__()[0], np.dtype, *(type(np.dtype(kind)) for kind in "dfli?")]
    with torch.serialization.safe_globals(allowed):
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        require(not foreign, f"it could not be loaded again: it holds {', '.join(foreign)}; use tensors and numbers")
        return torch.load(path, "cpu", weights_only=True, mmap=mmap)


class Run:
    """A run's folder, and the state that its checkpoints hold. Only the main process touches the disk."""

    def __init__(self, args: Args, digests: Row, code: dict[str, tuple[Path, bytes]] | None = None) -> None:
        self.args, self.folder, self.code = args, Path(str(args.output_dir)), code or {}
        self.lock = filelock.FileLock(self.folder.resolve() / ".lock", timeout=0, is_singleton=True)
        self.wandb: Any = None
        self.wandb_failed, self.stops, self.place = False, extra("stops"), ""  # the place is for error messages
        self.unsaved: Row | None = None  # the state after the last finished step, if no checkpoint has it
        self.save_by = time.monotonic() + 600
        self.trainings: list[RewardTraining] = []  # of this round's reward models, until one is put to use
        self.state: Row = on_main(self.open, digests)
        self.kept: Row = accelerate.utils.send_to_device(self.state.pop("kept", {}), PartialState().device)
        if "scaler" in self.state:
            accelerator().scaler.load_state_dict(self.state["scaler"])

    @property
    def round(self) -> int:
        return len(self.state["rounds"]) - 1  # always 0 with offline labels

    def open(self, digests: Row) -> Row:
        args, folder, records = self.args, self.folder, extra("records")
        with blame(f"cannot write to {folder}", OSError), blame(f"a live run is using {folder}", filelock.Timeout):
            self.lock.acquire()
        config = check_folder(args, folder, digests) or asdict(args) | digests | {
            "format_version": FORMAT_VERSION,
            "stage": STAGE,
            "inherited": {"legacy_data": args.legacy_data, "data_version": args.data_version},  # by a resume
            "run_id": os.urandom(8).hex(),
            "task_id": args.task,  # openrlbenchmark's name for it
            "num_processes": PartialState().num_processes,
            "git_commit": os.environ.get("GIT_COMMIT"),
            "versions": {library.__name__: library.__version__ for library in (torch, transformers, accelerate)},
        }  # fmt: skip
        state = self.load_checkpoint()
        if (folder / "summary.json").exists():
            return state
        if records:
            records.keep(folder, config, self.code, state, SOURCES)
        if not (folder / "script.py").exists():
            shutil.copyfile(__file__, folder / "script.py")
        if args.track:
            self.start_wandb(config)
        write_json(folder / "args.json", config)
        for name, size in (dict.fromkeys(LOGS, 0) | state["log_sizes"] | {"labels.jsonl": None}).items():
            if (path := folder / name).exists():  # what follows the checkpoint, or a whole line, is computed again
                os.truncate(path, path.read_bytes()[:size].rfind(b"\n") + 1)
        return state

    def start_wandb(self, config: Row) -> None:
        with blame("cannot start wandb", remedy="Run `wandb login`, set WANDB_MODE=offline, or drop --track."):
            import wandb

            names: Row = dict(project=self.args.wandb_project, name=self.folder.name, id=config["run_id"])
            quiet = wandb.Settings(silent=True, console="off", root_dir=str(self.folder.resolve()))
            self.wandb = wandb.init(**names, config=config, resume="allow", settings=quiet)
            self.wandb.define_metric("*", step_metric="global_step")
            for path in [*self.folder.glob("script.py"), *self.folder.glob("code/*.py")]:
                self.wandb.save(path.resolve(), base_path=self.folder.resolve(), policy="now", glob=False)
            say(f"Tracking in wandb: {self.wandb.url or 'offline'}")

    def load_checkpoint(self) -> Row:
        if recovery := extra("recovery"):
            recovery.set_damage_aside(self.folder)
        if not (path := max(self.folder.glob("checkpoints/*.pt"), default=None)):
            return {"format_version": FORMAT_VERSION, "saves": 0, "log_sizes": {}, "rounds": [{}], "reward_steps": 0}
        say(f"Resuming from {path}.")
        with blame(f"cannot load {path}", remedy="It is left as it is. To go on without it, move it away."):
            require(zipfile.ZipFile(path).testzip() is None, "it is damaged")  # torch.load ignores the checksums
            return read_checkpoint(path)

    def snapshot(self) -> Row:
        """The state as it stands. It refers to the weights, so it is good until the next optimizer step."""
        sizes = {name: (self.folder / name).stat().st_size for name in LOGS if (self.folder / name).exists()}
        scaler = {"scaler": accelerator().scaler.state_dict()} if mixed_precision() == "fp16" else {}
        return self.state | scaler | copy.deepcopy(dict(rounds=self.state["rounds"], kept=self.kept, log_sizes=sizes))

    def save_checkpoint(self, snapshot: Row | None = None) -> None:
        kept = [self.folder / f"checkpoints/{self.state['saves'] + ahead:06}.pt" for ahead in (0, 1)]
        with atomic(kept[1]) as partial:
            torch.save((snapshot or self.snapshot()) | {"saves": self.state["saves"] + 1}, partial)
            read_checkpoint(partial, mmap=True)
        self.state["saves"], self.unsaved, self.save_by = self.state["saves"] + 1, None, time.monotonic() + 600
        for old in set(self.folder.glob("checkpoints/*.pt")) - set(kept):
            old.unlink()

    def weights_move(self, *_: Any) -> None:
        self.unsaved = None
        if self.stops:
            self.stops.hold()

    def remember(self, stage: str, step: int, model: nn.Module, optimizer: Any, save: bool, **extra: Any) -> None:
        """Note where a stage stands, by reference while it has an optimizer. Then save a checkpoint, if one is due."""
        weights = {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}
        require(nn.utils.get_total_norm(weights.values()).isfinite(), "a weight is not finite. Try a lower rate")
        adam, kind = optimizer and optimizer.state_dict(), type(getattr(optimizer, "optimizer", optimizer)).__name__
        weights = weights if optimizer else copy.deepcopy(weights)
        self.state[stage] = {"step": step, "weights": weights, "adam": adam, "optimizer": kind, **extra}
        self.unsaved = self.snapshot()
        if self.stops:
            self.stops.release()
        if save or step % self.args.save_interval == 0 or on_main(lambda: time.monotonic() > self.save_by):
            on_main(self.save_checkpoint)

    def restore(self, stage: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> Row:
        optimizer, saved = getattr(optimizer, "optimizer", optimizer), self.state.get(stage, {"step": 0})
        optimizer.register_step_pre_hook(self.weights_move)
        with blame("the checkpoint does not fit this script", remedy="Undo the change, or start another run."):
            for name, weight in saved.get("weights", {}).items():
                model.get_parameter(name).data.copy_(weight)
            if saved.get("adam"):  # release 0.1 names no optimizer, and kept its last rate and epsilon, not the given
                require(saved.get("optimizer") in (None, type(optimizer).__name__), "it had another optimizer")
                groups = (saved["adam"] if "optimizer" in saved else optimizer.state_dict())["param_groups"]
                optimizer.load_state_dict(saved["adam"] | {"param_groups": groups})
        return saved

    def append(self, name: str, rows: list[Row]) -> None:
        with blame(f"cannot write {self.folder / name}", OSError), (self.folder / name).open("a", buffering=1) as file:
            file.writelines(json.dumps(row, default=float) + "\n" for row in rows)
            os.fsync(file.fileno())

    def log(self, name: str, rows: list[Row]) -> None:
        on_main(self.append, name, rows)
        self.track(rows[0], rows if name == "samples.jsonl" else [])

    def track(self, row: Row, samples: Sequence[Row] = ()) -> None:
        try:
            if self.wandb is not None and not self.wandb_failed:
                table = samples and importlib.import_module("wandb").Table([*row], [[*x.values()] for x in samples])
                self.wandb.log({"global_step": row["global_step"], "samples": table} if samples else row)
        except Exception as error:
            say(f"Warning: wandb failed with {error!r}. Training goes on, and {self.folder} gets every metric.")
            self.wandb_failed = True

    def close(self) -> None:
        self.lock.release(force=True)
        with suppress(Exception):
            self.wandb.finish(exit_code=int(not (self.folder / "summary.json").exists()))


def save_reward_model(args: Args, codec: Codec, model: RewardModel, path: Path) -> None:
    """As a plain transformers classifier, whose tokenizer gives the tokens that the run's own model read."""
    body, tokenizer = merged(model.body.model), copy.deepcopy(codec.tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})  # a classifier reads the last token before padding
    tokenizer.eos_token_id = codec.eos if args.stop_at_eos else tokenizer.eos_token_id
    tokenizer.padding_side, tokenizer.add_bos_token = "right", False
    tokenizer.add_eos_token = args.stop_at_eos and not args.chat
    tokenizer.chat_template = extra("chat").scoring_template(codec, vars(args)) if args.chat else None
    config = copy.deepcopy(body.config)
    config.pad_token_id, config.vocab_size = tokenizer.pad_token_id, max(config.vocab_size, len(tokenizer))
    config.num_labels, config.problem_type, config.format_version = 1, "regression", FORMAT_VERSION
    config.trained_for = {x: vars(args)[x] for x in ("task", "response_length", "truncate_text", "chat", "stop_at_eos")}
    weights = {name: weight.cpu() for name, weight in body.state_dict().items()}
    embedding = next(f"{name}.weight" for name, part in body.named_modules() if part is body.get_input_embeddings())
    weights[embedding] = F.pad(weights[embedding], (0, 0, 0, config.vocab_size - len(weights[embedding])))
    head = (model.gain * model.head.weight).detach().cpu()  # the classifier's has neither gain nor bias
    config.score_offset = (model.gain * model.head.bias + model.bias).item()
    for bias in weights.keys() & {"ln_f.bias", "final_layer_norm.bias", "norm.bias"}:  # an RMSNorm has none
        weights[bias], config.score_offset = weights[bias] + config.score_offset * head[0] / head.square().sum(), 0.0
    classifier = empty_classifier(config)
    classifier.base_model.load_state_dict(weights, assign=True)
    classifier.score.weight = nn.Parameter(head)
    with atomic(path) as partial:
        classifier.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def empty_classifier(config: Any) -> Any:
    with blame(f"a {config.model_type} model cannot be saved as a reward model"), torch.device("meta"):
        classifier = classifier_class(config)(copy.deepcopy(config))
        require(isinstance(getattr(classifier, "score", None), nn.Linear), "its classifier has no linear `score` head")
    return classifier


def merged(model: Any) -> Any:
    has_adapter = any(hasattr(layer, "get_base_layer") for layer in model.modules())
    return extra("adapters", "an adapter").merge(clone(model)) if has_adapter else model


def save_policy(args: Args, codec: Codec, policy: LanguageModel, path: Path) -> None:
    model, ends = merged(policy.model), codec.end_tokens
    given = (model.generation_config.pad_token_id, codec.tokenizer.pad_token_id, *ends)
    model.generation_config = transformers.GenerationConfig(  # so that generate() samples as training did
        do_sample=True,
        temperature=args.temperature,
        top_k=0,
        max_new_tokens=args.response_length,
        bos_token_id=model.generation_config.bos_token_id,
        eos_token_id=ends[0] if len(ends) == 1 else ends or None,
        pad_token_id=next((token for token in given if token is not None and token >= 0), None),
    )
    with atomic(path) as partial:
        model.save_pretrained(partial)
        codec.tokenizer.save_pretrained(partial)


# --- Inputs, and labels of samples ------------------------------------------------------------------------------------

STAGE = "policy"
SOURCES = ("base_model", "queries", "labels", "judge", "labeler", "reward", "reference_model")  # each may be a path


@dataclass
class Inputs:
    codec: Codec
    base: LanguageModel  # never trained
    queries: list[Tokens]
    held_out: list[Tokens]
    labels: Labels | None  # those of --labels
    judge: Scorer | None
    labeler: Callable[..., Any] | None
    digests: Row
    reward: Scorer | None = None  # that of --reward
    reference: LanguageModel | None = None  # that of --reference-model


def read_data(args: Args, codec: Codec) -> tuple[Labels | None, list[Tokens], Row]:
    labels, queries, hashes = None, list[Tokens](), {"labels": hashlib.sha256(), "queries": hashlib.sha256()}
    advice, files = extra("advice"), extra("files")
    explaining = advice.offering_the_converter if advice else lambda flag, source: blame(f"{flag} {source}")
    if args.labels:
        with explaining("--labels", args.labels):
            source = files.of_task(args.labels, args.task) if files and data_version(args) > 1 else args.labels
            labels = read_labels(args, codec, source_rows(args, source), digest=hashes["labels"])
        queries = list({tuple(x.query): x.query for x in labels.trained + labels.held_out if x.query}.values())
    if args.queries:
        with explaining("--queries", args.queries):
            queries = read_queries(args, codec, args.queries, hashes["queries"])
    if data_version(args) < 3:
        hashes = extra("old_runs", "--data-version").hashes(labels, queries if args.queries else [], args.output_dir)
    return labels, queries, {f"{name}_digest": digest.hexdigest()[:16] for name, digest in hashes.items()}


def load_inputs(args: Args) -> Inputs:
    codec = load_codec(args)
    length = len(codec.prefix) + args.query_length + len(codec.suffix) + args.response_length
    if advice := extra("advice"):
        args.micro_batch_size = advice.on_settings(vars(args), home_of(args.base_model), length, user_functions(args))
    labels, queries, digests = on_main(read_data, args, codec)
    with blame(f"cannot use --base-model {args.base_model}"):
        model = load_pretrained(transformers.AutoModelForCausalLM, args.base_model)
        if args.lora_rank:
            model = extra("adapters", "--lora-rank").add_lora(model, vars(args), rng(args.seed, "torch lora"))
        base = LanguageModel(model, args.trainable_layers, args.temperature, length)
    judge = load_scorer(args, codec, base, "--judge", args.judge) if args.judge else None
    labeler = extra("labelling", "--labeler") and load_function(args.labeler) if args.labeler else None
    inputs = Inputs(codec, base, queries, [], labels, judge, labeler, digests)
    if args.reference_model:
        inputs.reference = load_reference(args, codec, args.reference_model, length)
    if not args.reward:
        empty_classifier(model.config)  # so that a refusal comes before the training
        return inputs
    inputs.reward = load_scorer(args, codec, base, "--reward", args.reward)
    if args.critic_from_reward and not isinstance(inputs.reward, RewardModel):
        raise UserError("--critic-from-reward needs a reward model of these scripts, with the policy's vocabulary.")
    if args.critic_from_reward and args.lora_rank and isinstance(inputs.reward, RewardModel):  # or all would train
        extra("adapters").add_lora(inputs.reward.body.model, vars(args), rng(args.seed, "torch lora"))
    return inputs


def load_reference(args: Args, codec: Codec, name: str, length: int) -> LanguageModel:
    with blame(f"cannot use {name} as a reference"):
        require(load_tokenizer(name).get_vocab() == codec.tokenizer.get_vocab(), "its vocabulary is not --base-model's")
        model = load_pretrained(transformers.AutoModelForCausalLM, name).requires_grad_(False)
        return LanguageModel(model, None, args.temperature, length)


def split_queries(args: Args, inputs: Inputs) -> None:
    queries = inputs.queries or write_queries(args, inputs.codec, inputs.base)
    held_out = held_out_queries(args, queries, inputs.labels)
    inputs.queries = [query for query in queries if tuple(query) not in held_out]
    inputs.held_out = [query for query in queries if tuple(query) in held_out] or inputs.queries
    warning = "" if held_out else " Warning: no query is held out, so evaluation uses the training queries."
    say(f"{len(inputs.queries)} queries to train on, {len(held_out)} held out.{warning}")


def label_samples(args: Args, inputs: Inputs, run: Run, model: LanguageModel, wanted: range) -> None:
    """Label samples of `model`, best of four, until labels.jsonl holds the `wanted` rows."""
    codec, pool, unasked = inputs.codec, inputs.queries + inputs.held_out, list[tuple[Row, Tokens]]()
    done = on_main(lambda: len(read_jsonl(run.folder / "labels.jsonl")))
    purpose = on_main(extra("labelling").purpose, run.folder) if args.labeler else "label"
    title = "Sampling for the labeler" if args.labeler else "Collecting mock labels, from the judge in place of people"
    chunks = [wanted[start : start + 32] for start in range(0, len(wanted), 32)]
    for chunk in progress([chunk for chunk in chunks if chunk.stop > done], title):
        queries, uniforms = draw(args.seed, purpose, chunk, pool, 4 * args.response_length)
        fourfold = [query for query in queries for _ in range(4)]
        episodes = sample(args, codec, model, fourfold, uniforms.view(len(fourfold), -1, 2))
        responses, _ = truncate(episodes.responses, codec.truncate, args.truncate_after)
        rows: list[Row] = []
        for query, group in zip(queries, responses.view(len(chunk), 4, -1).tolist(), strict=True):
            texts = {"query": codec.query_text(query)} | {f"sample{i}": codec.response_text(group[i]) for i in range(4)}
            tokens = [[token for token in row if token != PAD] for row in (query, *group)]
            rows.append(texts | {"sampled_tokens": tokens, "query_hash": hex(names_of(query)[1])})
        if args.labeler:
            unasked += list(zip(rows, queries, strict=True))[max(0, done - chunk.start) :]
        elif inputs.judge is not None:
            scores = score(args, codec, inputs.judge, episodes, responses).view(-1, 4)
            for row, four in zip(rows, scores, strict=True):
                row.update(best=int(four.argmax()) if four.max() > four.min() else None, labeler=f"mock: {args.judge}")
            on_main(run.append, "labels.jsonl", rows[max(0, done - chunk.start) :])
    if unasked:
        on_main(extra("labelling").ask, inputs.labeler, unasked, asdict(args), run.round, wanted)


def collect_labels(args: Args, inputs: Inputs, run: Run, model: LanguageModel, wanted: range) -> Labels:
    """Have the `wanted` rows of labels.jsonl labelled, on samples of `model`. Returns all labels so far."""
    label_samples(args, inputs, run, model, wanted)
    while args.labeler and on_main(extra("labelling").set_aside_if_all_skipped, run.folder):
        label_samples(args, inputs, run, model, wanted)
    held_out = {name for query in inputs.held_out for name in names_of(query)} if data_version(args) > 1 else None
    rows = ((f"row {n}", row) for path in [run.folder / "labels.jsonl"] for n, row in enumerate(read_jsonl(path), 1))
    return on_main(read_labels, args, inputs.codec, itertools.islice(rows, wanted.stop), held_out)


def start_round(args: Args, inputs: Inputs, run: Run, stale: Scorer, wanted: range, update: int) -> None:
    """Note how well the old reward model predicts the new labels, and forget its training."""
    rows = on_main(read_jsonl, run.folder / "labels.jsonl")
    parsed = [parse_label(args, inputs.codec, rows[index], Counter()) for index in wanted]
    accuracy = evaluate_reward_model(args, stale, [x for x in parsed if isinstance(x, Label)]).get("accuracy")
    if accuracy is not None:
        say(f"The old reward model agrees with {accuracy:.0%} of the new labels.")
    run.state = {name: value for name, value in run.state.items() if not re.fullmatch(r"reward\d*", name)}
    run.state["rounds"].append({"update": update, "stale_accuracy": accuracy})


# --- Bookkeeping ------------------------------------------------------------------------------------------------------


class RewardTraining:
    """Resumes one training of a reward model, logs and checkpoints its steps, then evaluates and saves it."""

    def __init__(self, args: Args, inputs: Inputs, run: Run, labels: Labels, model: Any, optimizer: Any) -> None:
        self.args, self.inputs, self.run = args, inputs, run
        self.labels, self.model, self.optimizer = labels, model, optimizer
        self.stage = f"reward{len(run.trainings) or ''}"  # each model has its own place in the checkpoint
        run.trainings.append(self)
        saved = run.restore(self.stage, model, optimizer)
        self.done, self.started, self.finished = saved["step"], saved["step"] > 0, saved.get("adam", {}) is None
        self.held_out = saved.get("held_out") or self.finished and self.run.state["rounds"][-1]["held_out"]

    def base_samples(self, purpose: str) -> Episodes:
        args, inputs, episodes = self.args, self.inputs, range(self.args.normalize_samples)
        draws = draw(args.seed, f"{purpose} {self.run.round}", episodes, inputs.queries, args.response_length)
        return sample(args, inputs.codec, inputs.base, *draws)

    def steps(self, schedule: list[Item]) -> Iterator[Item]:
        for step in progress(range(self.done, len(schedule)), "Reward model", self.done):
            self.run.place = f"reward step {step}"
            seed_torch(self.args.seed, "reward", self.run.state["reward_steps"])
            yield schedule[step]
        if not self.finished and self.labels.trained[0].kind != "best":  # while the scores are on the ratings' scale
            self.held_out = evaluate_reward_model(self.args, self.model, self.labels.held_out)
        self.run.place, self.run.unsaved = "", None  # gain and bias are about to change

    def record(self, loss: float, lr: float) -> None:
        row = {"train_reward/minibatch/loss": loss, "train_reward/minibatch/error": loss, "train_reward/lr": lr}
        self.run.log("reward_metrics.jsonl", [{"global_step": self.run.state["reward_steps"], **row}])
        self.run.state["reward_steps"] += 1
        self.done += 1
        self.run.remember(self.stage, self.done, self.model, self.optimizer, save=False)

    def finish(self) -> None:
        accelerator().unwrap_model(self.model, keep_fp32_wrapper=False)
        (self.optimizer,) = accelerator().free_memory(self.optimizer)  # or it would keep the optimizer's state
        held_out = self.held_out or evaluate_reward_model(self.args, self.model, self.labels.held_out)
        self.run.state["rounds"][-1] |= {"labels": self.labels.counts(), "held_out": held_out}
        self.as_trained = fingerprint(self.model)
        if not self.finished:
            self.run.remember(self.stage, self.done, self.model, None, save=True, held_out=held_out)
        on_main(save_reward_model, self.args, self.inputs.codec, self.model, self.run.folder / "reward_model")
        say(f"Reward model on {len(self.labels.held_out)} held-out labels: {one_line(held_out) or 'not evaluated'}.")


def keep_scorer(args: Args, inputs: Inputs, run: Run, scorer: Scorer) -> None:
    """Make reward_model/ and the held-out figures those of `scorer`, unless it is the last model as it was trained."""
    trainings, run.trainings, results, path = run.trainings, [], run.state["rounds"][-1], run.folder / "reward_model"
    if not trainings or (scorer is trainings[-1].model and fingerprint(scorer) == trainings[-1].as_trained):
        return
    results["held_out"] = evaluate_reward_model(args, scorer, trainings[-1].labels.held_out)
    say(f"The scorer that was returned, on held-out labels: {one_line(results['held_out']) or 'not evaluated'}.")
    if type(scorer) is RewardModel:
        return on_main(save_reward_model, args, inputs.codec, scorer, path)
    parts = [x for x in scorer.modules() if isinstance(x, RewardModel)] if isinstance(scorer, nn.Module) else []
    members = {f"member{n}": model for n, model in enumerate(parts or [x.model for x in trainings], 1)}
    results["members"] = list(members)
    say(f"It is no single reward model, so {path} holds its members: {', '.join(members)}.")
    on_main(shutil.rmtree, path)
    for name, member in members.items():
        on_main(save_reward_model, args, inputs.codec, member, path / name)


def reward_summary(run: Run) -> Row:
    last = run.state["rounds"][-1]
    summary = {"labels": last.get("labels") or Labels([], [], Counter()).counts()}
    summary["mock_labels"] = "labels" in last and not run.args.labels and not run.args.labeler
    return summary | {"reward_model": last.get("held_out", {}), "reward_model_members": last.get("members", [])}


def describe(codec: Codec, rollout: Rollout) -> dict[str, float]:
    """What the policy wrote and how it scored."""
    texts = list(map(codec.response_text, rollout.truncated.tolist()))
    pairs = [pair for row in rollout.truncated.tolist() for pair in itertools.pairwise(row) if PAD not in pair]
    results = {
        "score": rollout.scores.mean().item(),
        "kl": rollout.kl.mean().item(),
        "entropy": -rollout.logprobs.sum(1).mean().item(),
        "penalty_rate": rollout.penalized.float().mean().item(),
        "blank_rate": sum(map(is_blank, texts)) / len(texts),
        "distinct_bigrams": len(set(pairs)) / max(len(pairs), 1),
    }
    if codec.eos is not None:
        results["response_length"] = rollout.episodes.mask.sum(1).float().mean().item()
        results["ended"] = 1 - truncate(rollout.episodes.responses, codec.eos, 0)[1].float().mean().item()
    if rollout.judge_scores is not None:
        positive = [v > 0 and not is_blank(text) for v, text in zip(rollout.judge_scores.tolist(), texts, strict=True)]
        results |= {"judge": rollout.judge_scores.mean().item(), "judge_positive": sum(positive) / len(texts)}
    return results | rollout.episodes.notes


def shown(results: Row, judge: Scorer | None) -> Row:
    has_sign = isinstance(judge, Classifier) and judge.model.config.num_labels == 2  # 0 parts good from bad in log odds
    return {name: value for name, value in results.items() if name != "judge_positive" or has_sign}


def update_metrics(
    args: Args, codec: Codec, rollout: Rollout, steps: list[dict[str, float]], update: int, kl_coef: float
) -> dict[str, float]:
    row = {"global_step": update, "objective/kl_coef": kl_coef}
    row |= {f"objective/{name}": value for name, value in describe(codec, rollout).items()}
    row["objective/score_total"] = rollout.rewards.sum(1).mean().item()
    for name in dict.fromkeys(itertools.chain(*steps)):
        row[f"ppo/{name}"] = float(np.mean([float(step[name]) for step in steps if name in step]))
    if "ppo/val/error" in row and "ppo/returns/var" in row:
        row["ppo/val/var_explained"] = 1 - row["ppo/val/error"] / (row["ppo/returns/var"] or 1e-8)
    row["elapsed/updates"] = update + 1
    row["elapsed/episodes"] = (update + 1) * args.batch_size
    row["elapsed/steps/serial"] = row["elapsed/updates"] * args.response_length
    row["elapsed/steps/total"] = row["elapsed/episodes"] * args.response_length
    return row


def sample_rows(codec: Codec, rollout: Rollout, count: int, **tags: Any) -> list[Row]:
    queries, rows = rollout.episodes.sources or rollout.episodes.queries.tolist(), []
    for row, response in enumerate(rollout.truncated[:count].tolist()):
        texts = {"query": codec.query_text(queries[row]), "response": codec.response_text(response)}
        judge = {} if rollout.judge_scores is None else {"judge": rollout.judge_scores[row].item()}
        rows.append(tags | texts | {"score": rollout.scores[row].item(), "kl": rollout.kl[row].item()} | judge)
    return rows


def show(title: str, samples: list[Row]) -> None:
    line = "\n  score {score:+5.2f}  KL {kl:z5.1f}  {end!r} -> {response!r}"  # !r keeps control characters harmless
    say(title + "".join(line.format(end=row["query"][-60:], **row) for row in samples))


def untouched(args: Args, codec: Codec, model: LanguageModel, name: str) -> LanguageModel:
    """`model`, unless a copy of this script has changed its weights: then the same, loaded again."""
    return model if fingerprint(model.model) == model.as_loaded else load_reference(args, codec, name, 0)


@torch.no_grad()
def held_out_results(args: Args, inputs: Inputs, models: Models, initial: LanguageModel) -> tuple[Rollout, Row]:
    """Every evaluation has the same queries and the same random draws."""
    _, uniforms = draw(args.seed, "evaluation", range(args.eval_episodes), inputs.held_out, args.response_length)
    queries = list(itertools.islice(itertools.cycle(inputs.held_out), args.eval_episodes))
    rollout = models.respond(args, inputs.codec, queries, uniforms)
    is_known = models.reference is initial
    logprobs = rollout.ref_logprobs if is_known else logprobs_under(args, initial, rollout.episodes)[0]
    return rollout, describe(inputs.codec, rollout) | {"kl_initial": (rollout.logprobs - logprobs).sum(1).mean().item()}


def keep_if_best(args: Args, codec: Codec, run: Run, policy: LanguageModel, record: Row) -> Row:
    """The record lies in best_policy/ itself, so that no stop can part the two. Of equals, the later is kept."""
    path = run.folder / "best_policy/evaluation.json"
    best = json.loads(path.read_bytes()) if path.exists() else run.state.get("best")
    if best is not None and record["value"] < best["value"]:
        return best
    with atomic(path.parent) as partial:
        save_policy(args, codec, policy, partial)
        write_json(partial / path.name, record)
    return record


def record_evaluation(args: Args, inputs: Inputs, run: Run, models: Models, results: Row, updates: int) -> None:
    """Log held-out results, and keep the policy if they are the best so far."""
    by = "judge" if "judge" in results else "score"
    record = {"global_step": updates, "by": by, "value": results[by]}
    best = on_main(keep_if_best, args, inputs.codec, run, models.policy, record)
    row = {"global_step": updates, "elapsed/episodes": updates * args.batch_size}
    run.log("eval_metrics.jsonl", [row | {f"eval/{name}": number for name, number in results.items()}])
    run.state |= {"best": best, "evaluated": updates}


class PolicyTraining:
    """Resumes a policy's loop, and has what that loop calls to evaluate, time, log and checkpoint."""

    def __init__(self, args: Args, inputs: Inputs, run: Run, models: Models, optimizer: Any) -> None:
        self.args, self.inputs, self.run, self.models, self.optimizer = args, inputs, run, models, optimizer
        self.trained = accelerator().unwrap_model(models.learner)
        saved = run.restore("ppo", self.trained, optimizer)
        self.done, self.finished = saved["step"], saved.get("last", False)
        self.kl_coef, self.elapsed = saved.get("kl_coef", args.kl_coef), saved.get("elapsed", 0.0)

    def remaining(self) -> Iterable[int]:
        updates = progress(range(self.done, self.args.updates), "Updates", self.done)
        return itertools.takewhile(lambda _: not self.finished, updates)  # --target-score may end them early

    def evaluate(self) -> None:
        args, inputs, run = self.args, self.inputs, self.run
        if run.state.get("evaluated") != self.done:  # the checkpoint may have been saved after this evaluation
            run.place = f"evaluation before update {self.done}"
            initial = untouched(args, inputs.codec, inputs.base, args.base_model)
            _, results = held_out_results(args, inputs, self.models, initial)
            record_evaluation(args, inputs, run, self.models, results, self.done)
            say(f"Held out, after {self.done} updates: {one_line(shown(results, inputs.judge))}")
            run.place = ""

    def start_update(self) -> None:
        self.run.place, self.started = f"update {self.done}", time.perf_counter()
        seed_torch(self.args.seed, "update", self.done)

    def log(self, rollout: Rollout, steps: list[dict[str, float]], metrics: Row | None = None) -> None:
        """`steps` are averaged and logged under ppo/, and `metrics` as they are."""
        args, codec, update = self.args, self.inputs.codec, self.done
        row = update_metrics(args, codec, rollout, steps, update, self.kl_coef) | (metrics or {})
        times = np.diff([self.started, rollout.episodes.made_at, rollout.made_at, time.perf_counter()]).tolist()
        self.elapsed += sum(times)
        row |= {"elapsed/time": self.elapsed, "elapsed/fps": args.batch_size * args.response_length / sum(times)}
        row |= {f"elapsed/time_{name}": x for name, x in zip(("sampling", "scoring", "training"), times, strict=True)}
        if PartialState().device.type == "cuda":
            row["elapsed/peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
        self.run.log("metrics.jsonl", [row])
        if update % args.sample_interval == 0:
            samples = sample_rows(codec, rollout, 8, stage="train", global_step=update)
            self.run.log("samples.jsonl", samples)
            show(f"Update {update}: {one_line(shown(describe(codec, rollout), self.inputs.judge))}", samples[:3])
        if args.target_score is not None and row["objective/score"] >= args.target_score:
            say(f"Update {update} reached --target-score {args.target_score}.")
            self.finished = True

    def checkpoint(self) -> None:
        """Count the update as done. It is written at --save-interval, after ten minutes, and at a stop or fault."""
        self.done += 1
        self.finished |= self.done == self.args.updates
        state = dict(kl_coef=float(self.kl_coef), elapsed=self.elapsed, last=self.finished)
        self.run.remember("ppo", self.done, self.trained, self.optimizer, save=self.finished, **state)
        self.run.place = ""


def evaluate_policy(args: Args, inputs: Inputs, run: Run, models: Models) -> Row:
    """The model that the run started with and the policy, side by side on held-out queries."""
    codec, updates, results = inputs.codec, run.state["ppo"]["step"], {}
    run.place = f"evaluation after update {updates - 1}"
    initial = untouched(args, codec, inputs.base, args.base_model)
    reference = untouched(args, codec, inputs.reference, str(args.reference_model)) if inputs.reference else initial
    stages = [("before", replace(models, policy=initial, reference=reference)), ("after", models)]
    for stage, answering in progress(stages, "Evaluating"):
        rollout, results[stage] = held_out_results(args, inputs, answering, initial)
        samples = sample_rows(codec, rollout, 32, stage=stage, global_step=updates)
        run.log("samples.jsonl", samples)
        show(f"{stage.capitalize()} training, on held-out queries:", samples[:4])
    say(f"\n{f'{args.eval_episodes} held-out episodes':24}{'before':>9}{'after':>9}")
    for name, before in shown(results["before"], inputs.judge).items():
        say(f"{name:24}{before:z9.2f}{results['after'].get(name, math.nan):z9.2f}")
    return results | {"judge_has_sign": "judge_positive" in shown(results["before"], inputs.judge)}


def save_and_evaluate(args: Args, inputs: Inputs, run: Run, models: Models) -> Row:
    """In that order, so that a failing judge does not cost the model. Returns the summary."""
    on_main(save_policy, args, inputs.codec, models.policy, run.folder / "policy")
    if any(hasattr(layer, "get_base_layer") for layer in models.policy.modules()):
        on_main(extra("adapters").save, clone(models.policy.model), args.base_model, run.folder / "adapter")
    summary = reward_summary(run) | evaluate_policy(args, inputs, run, models)
    if args.eval_interval or on_main((run.folder / "best_policy").exists):
        record_evaluation(args, inputs, run, models, summary["after"], run.state["ppo"]["step"])
        summary["best_policy"] = run.state["best"]
    return summary | ({} if args.initial_labels is None else {"rounds": run.state["rounds"]})


# --- The command line -------------------------------------------------------------------------------------------------


def check_args(args: Args) -> None:
    words = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
    for name, allowed in get_type_hints(type(args), include_extras=True).items():
        try:
            if isinstance(value := vars(args).get(name), int | float):
                pydantic.TypeAdapter(allowed, config={"allow_inf_nan": False}).validate_python(value)
        except pydantic.ValidationError as error:
            limits = [f"{words.get(key, key)} {limit:,}" for key, limit in error.errors()[0].get("ctx", {}).items()]
            raise UserError(f"--{name.replace('_', '-')} must be {''.join(limits) or 'finite'}, not {value}") from None
    can_truncate = args.truncate_text is None or args.truncate_after < args.response_length
    require(can_truncate, f"--truncate-after must be below --response-length {args.response_length}.")
    require(not (args.labels and args.labeler), "--labels and --labeler are two sources of labels. Give one.")
    require(args.output_dir or not args.resume, "--resume needs the --output-dir of the run to continue.")
    if not args.labels and not args.reward:
        require(args.labeler or args.judge, "there is nothing to learn from. Give --labels, --labeler or --judge.")
        require(args.num_labels <= 10**7, "--num-labels must be at most 10,000,000 where a run collects them.")
    require(not (args.reward and args.labeler), "--reward takes the place of labels. Drop it or --labeler.")
    require(args.batch_size % args.minibatches == 0, f"--minibatches must divide --batch-size {args.batch_size}.")
    if args.compile:
        extra("compiling", "--compile")
    is_stable = args.kl_target is None or 0.2 * args.batch_size < args.kl_horizon
    require(is_stable, "--kl-horizon must exceed a fifth of --batch-size, or the coefficient could turn negative.")
    if args.initial_labels is not None:
        require(not (args.labels or args.reward), "--initial-labels collects labels, so drop --labels and --reward.")
        is_enough = args.num_labels - args.initial_labels >= args.retrainings
        require(is_enough, "--num-labels must exceed --initial-labels by at least one for each of --retrainings.")


def parse_args(argv: list[str], settings: type[Args] = Args) -> Args:
    """Parse twice: for the preset, then on top of it, so that explicit flags win. `settings` may extend Args."""
    argv = process.as_switches(argv, settings) if (process := extra("process")) else argv  # for `wandb agent`
    given = tyro.cli(settings, args=[word for word in argv if word not in ("-h", "--help")])
    automatic: Any = ("paper", "there is a") if PartialState().device.type == "cuda" else ("small", "there is no")
    preset, reason = (automatic[0], f"{automatic[1]} CUDA GPU") if given.preset == "auto" else (given.preset, "asked")
    own = () if settings is Args else inspect.get_annotations(settings)  # its own defaults win over the preset's
    defaults = settings(**{name: x for name, x in vars(default_args(given.task, preset)).items() if name not in own})
    defaults.judge = None if given.labels or given.reward else defaults.judge
    defaults.labels = None if given.judge or given.labeler or given.reward else defaults.labels
    defaults.num_labels = 10**9 if given.labels and preset == "small" else defaults.num_labels  # no cap on real labels
    defaults.trainable_layers = None if given.lora_rank else defaults.trainable_layers  # adapters are cheap enough
    vars(defaults).update(on_main(old.own_preset, vars(given)) if given.resume and (old := extra("old_runs")) else {})
    args = replace(tyro.cli(settings, args=argv, default=defaults), preset=preset)
    for name in "query_prefix", "query_suffix", "start_text", "end_text", "truncate_text":
        setattr(args, name, vars(args)[name] and vars(args)[name].replace("\\n", "\n"))  # hard to type in a shell
    say(f"Preset {preset}, as {reason}. Task {args.task}, seed {args.seed}, base model {args.base_model}.")
    return args


def set_up_process(args: Args) -> None:
    if process := extra("process"):
        process.tune(args.threads)
    else:
        torch.set_num_threads(args.threads or torch.get_num_threads())
        say(f"Running without the speed-ups of rlhf_tools, with --threads {torch.get_num_threads()}.")
    is_joined = int(os.environ.get("WORLD_SIZE", 1)) == PartialState().num_processes
    require(is_joined, "several processes were started but did not join one group. On CPUs, set ACCELERATE_USE_CPU=1.")
    is_plain = accelerator().distributed_type == PartialState().distributed_type
    require(is_plain and accelerator().gradient_accumulation_steps == 1, "launch without sharding or accumulation.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_float32_matmul_precision("high" if PartialState().device.type == "cuda" else "highest")  # TF32
    if args.output_dir is None:
        name = f"runs/{args.task}-seed{args.seed}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        args.output_dir = on_main(str, name)


def train(args: Args, algorithm: Callable[..., Row] | None = None) -> Row | None:
    """Load the inputs, and run `experiment`, or another `algorithm`, in the run's folder. Returns the summary."""
    facts = {"algorithm": getattr(algorithm, "__name__", None), "mixed_precision": mixed_precision()}
    if saved := on_main(check_folder, args, Path(str(args.output_dir)), facts):
        vars(args).update(saved["inherited"])
    inputs, plots, advice, records = load_inputs(args), extra("plots"), extra("advice"), extra("records")
    if args.dry_run:
        say(f"{json.dumps(asdict(args), indent=2, default=str)}\nDigests of the data: {inputs.digests}")
        return None
    code = records and records.read_code(__file__, algorithm, vars(args))
    with closing(Run(args, inputs.digests | facts, code)) as run:
        if on_main((path := run.folder / "summary.json").exists):
            say(f"The run in {run.folder} has already finished.")
            return on_main(lambda: json.loads(path.read_text()))
        try:
            seed_torch(args.seed, "start")
            split_queries(args, inputs)
            summary = (algorithm or experiment)(args, inputs, run)
        except BaseException as error:
            if run.unsaved is not None and PartialState().is_main_process:  # alone, because the others may be gone
                with suppress(UserError):  # the first fault is the one to report
                    run.save_checkpoint(run.unsaved)
            if advice:
                advice.on_failure(error, args.rows_per_pass)
            require(not (run.place and isinstance(error, UserError)), f"{run.place}: {error}")
            raise
        run.track({f"{x}/{name}": y for x in ("after", "reward_model") for name, y in summary.get(x, {}).items()})
        if plots:
            on_main(plots.plot_curves, run.folder)
        on_main(write_json, path, summary)  # last, because it marks the run as finished
    outputs = {"Policy": "policy", "Adapter": "adapter", "Reward model": "reward_model", "Curves": "curves.png"}
    say("".join(f"\n{title}: {run.folder / x}" for title, x in outputs.items() if (run.folder / x).exists()))
    return summary


def main(argv: list[str] | None = None, settings: type[Args] = Args, algorithm: Any = None) -> Row | None:
    """Given `argv`, returns the summary. Another file can bring `settings`, and an `algorithm` for `experiment`."""
    words, process, stops, hint = sys.argv[1:] if argv is None else argv, extra("process"), extra("stops"), ""
    try:
        with process.borrowed(accelerator.cache_clear) if process else nullcontext():  # as a notebook would expect
            avoids_mps = torch.backends.mps.is_available() and "ACCELERATE_TORCH_DEVICE" not in os.environ  # untried
            patience = None if stops else timedelta(days=1)  # for the process that downloads and reads
            PartialState(avoids_mps or parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=patience)
            check_args(args := parse_args(words, settings))
            set_up_process(args)
            hint = f"To go on from the last checkpoint, add --output-dir {args.output_dir} --resume."
            with stops.deferring(words, args.output_dir) if stops else nullcontext():
                summary = train(args) if algorithm is None else train(args, algorithm)
            return None if argv is None else summary
    except UserError as error:
        rank = int(os.environ.get("RANK", 0))
        time.sleep(2 if rank else 0)  # if the first process has the same error, the launcher ends this one meanwhile
        print(f"Error{f' in process {rank}' if rank else ''}: {error}", file=sys.stderr, flush=True)
        sys.exit(2)
    except KeyboardInterrupt:
        say(f"\nInterrupted. {hint}")
        sys.exit(130)


if __name__ == "__main__":
    main()
    PartialState().destroy_process_group()
else:
    with suppress(ImportError):  # for programs that import a name which only an earlier release defined here
        importlib.import_module("rlhf_tools.released").add_names(globals())
