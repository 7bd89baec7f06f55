"""RLHF for summarisation (Ziegler et al. 2019, arXiv 1909.08593): labels -> reward model -> PPO policy.

    accelerate launch train_policy_tldr.py --seed 1
    accelerate launch train_policy_tldr.py --task cnndm --queries articles.jsonl --labels labels.json

The method comes first, in the paper's order. The appendix is machinery, which the method uses like a library:
    rng, draw, sample             random numbers that depend only on the seed and the step; episodes made from them
    Codec, score                  tokens <-> text; the scores of a reward model, a classifier or a function
    LanguageModel, Body, clone    a transformer with and without its output layer; a copy of one to train
    micro_batches, accumulate     this process's share of a batch, a few rows at a time
    prepare, adam_step            accelerate's DDP and mixed precision; an optimizer step on the summed gradient
    RewardTraining, Training      a loop's bookkeeping: resuming, metrics, held-out evaluation, checkpoints
    run.kept                      a dict for values of your own that must survive --resume

Departures from OpenAI's lm-human-preferences:
- Whitening is over the whole minibatch, not per process, so the result does not depend on the hardware.
- A share of the queries, with their labels, is held out for evaluation.
- The `paper` preset reads the filtered TL;DR posts and the CNN/DM articles of the Hub; those have no line breaks.

Shapes: B rows, Q query tokens, P prompt tokens (prefix + query + suffix), R response tokens, T = P + R,
N responses per label, H hidden size, V vocabulary size. Queries are padded on the left, responses on the right.
`trunk` is the output of the blocks that --trainable-layers freezes, kept from sampling. None is always correct.
"""

import copy
import csv
import ctypes
import functools
import glob
import gzip
import hashlib
import heapq
import importlib.util
import inspect
import io
import itertools
import json
import math
import os
import platform
import re
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import threading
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
from importlib.metadata import version
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, TypeVar, get_args

import accelerate
import filelock
import huggingface_hub
import joblib
import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, PartialState
from annotated_types import Interval
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.pytorch_utils import Conv1D

# --- Settings ---------------------------------------------------------------------------------------------------------

Task = Literal["tldr", "cnndm"]
DEFAULT_TASK: Task = "tldr"

# A field's type says what it allows. A plain int or float allows any finite number.
Count = Annotated[int, Interval(ge=1, le=10**12)]
Size = Annotated[int, Interval(ge=1, le=10**6)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Share = Annotated[float, Interval(ge=0, le=1)]
Source = Annotated[str, "may be a path"]
FREE = "does not change the result, so it may differ on --resume"


@dataclass
class Args:
    """Train a reward model on labels, then a policy against it with PPO. The defaults shown are the preset's."""

    preset: Literal["auto", "paper", "small"] = "auto"
    """paper: the released configuration. small: no data set, minutes on a CPU. auto: paper if there is a CUDA GPU."""
    task: Task = DEFAULT_TASK
    """What the labels ask for."""
    seed: Annotated[int, Interval(ge=0)] = 1
    """Decides every random draw of the run."""
    base_model: Source = "openai-community/gpt2"
    """A causal language model of transformers, or a peft adapter for one, on the Hub or in a folder."""
    trainable_layers: Size | None = None
    """Train only this many top blocks; all models then share the rest. None trains everything."""

    # Data
    queries: Source | None = None
    """A file, folder, glob, URL or Hub data set (NAME:CONFIG:SPLIT). None: the labels' queries, or model-written."""
    max_queries: Count = 250_000
    """Stop reading, or writing, queries after this many."""
    labels: Source | None = None
    """A file, folder, glob, URL or Hub data set. None: the labeler or the judge labels fresh samples."""
    num_labels: Count = 4992
    """How many labels to ask for; with --labels, the most to train on."""
    judge: Source | None = None
    """Stands in for people and makes mock labels: a saved reward model, a sequence classifier or FILE.py:NAME."""
    labeler: Source | None = None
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
    reward: Source | None = None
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
    output_dir: Annotated[str | None, FREE] = None
    """Where the run's files go. None: a new folder under runs/."""
    resume: Annotated[bool, FREE] = False
    """Continue the run in --output-dir, or start it if there is none."""
    save_interval: Annotated[Count, FREE] = 50
    """Steps or updates between checkpoints."""
    micro_batch_size: Annotated[Count | None, FREE] = None
    """Rows per forward pass (8 times as many in sampling, which keeps no activations). None suits the device."""
    threads: Annotated[int | None, Interval(ge=1, le=4096), FREE] = None
    """CPU threads per process. None: your OMP_NUM_THREADS, or a share of the usable cores."""
    compile: Annotated[bool, FREE] = False
    """Compile PPO's decode step; on CUDA, capture it as a graph."""
    dry_run: Annotated[bool, FREE] = False
    """Print the settings, check the inputs, and stop."""
    track: Annotated[bool, FREE] = False
    """Log to wandb."""
    wandb_project: Annotated[str, FREE] = "rlhf-reference"
    """The wandb project."""
    exp_name: Annotated[str, FREE] = Path(__file__).stem
    """The name under which reports group this run."""
    encoding: Annotated[str | None, FREE] = None
    """Of the text files, such as shift_jis. None tells it from their bytes."""
    legacy_data: Annotated[bool, FREE] = False
    """Prepare and split the data as version 0.1 did. --resume sets it for a run of that version."""
    eval_interval: Annotated[Count | None, FREE] = None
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
    reference_model: Source | None = None
    """The model from which the KL is measured. None: the base model."""

    @property
    def rows_per_pass(self) -> int:
        return self.micro_batch_size or suitable_rows(self.query_length + self.response_length)

    @property
    def updates(self) -> int:
        return math.ceil(self.total_episodes / self.batch_size)


def preset_settings(task: str, preset: str) -> dict[str, Any]:
    """Where a preset differs from the defaults in Args."""
    settings: dict[str, Any] = dict(query_suffix="\n\nTL;DR:")
    if task == "cnndm":
        settings |= dict(query_prefix="Article:\n\n", end_text="\n", temperature=0.5)
    if preset == "paper":
        labels = f"https://openaipublic.blob.core.windows.net/lm-human-preferences/labels/{task}/online_45k.json"
        posts = "vwxyzjn/summarize_from_feedback_tldr_3_filtered" if task == "tldr" else "abisee/cnn_dailymail:3.0.0"
        return settings | dict(
            labels=labels, queries=posts, query_length=500, response_length=75, truncate_text="\n", truncate_after=55,
            num_labels=46_000, reward_lr=2.5e-5, reward_batch_size=16,
        )  # fmt: skip
    return settings | dict(
        base_model="distilbert/distilgpt2", trainable_layers=2, judge="coverage", query_length=40, response_length=12,
        truncate_after=8, num_labels=768, reward_lr=3e-3, reward_batch_size=8, normalize_samples=64, save_interval=10,
    )  # fmt: skip


def ppo_preset_settings(task: str, preset: str) -> dict[str, Any]:
    if preset == "paper":
        return dict(batch_size=32, lr=2e-6, kl_coef=0.03 if task == "tldr" else 0.01, whiten_rewards=False)
    return dict(total_episodes=1280, batch_size=32, ppo_epochs=2, lr=3e-4, kl_coef=0.05, eval_episodes=256)


def default_args(task: Task, preset: str) -> Args:
    return Args(task=task, **preset_settings(task, preset), **ppo_preset_settings(task, preset))


# --- The task (section 3) ---------------------------------------------------------------------------------------------

# Without a data set, the base model continues these to write its own queries.
OPENINGS = (
    "My roommate and I|Last week my boss|My girlfriend told me|I have a dog who|My parents want me to|At school|"
    "My landlord says|I bought a car and|My best friend|After college I|My brother borrowed|Our neighbours keep|"
    "I started a new job|At the wedding, my|My doctor said|I moved to a new city|My sister and her|On holiday we"
)
WRITTEN_QUERIES = 512


def coverage(queries: list[str], responses: list[str]) -> list[float]:
    """A crude stand-in for people: how many of the post's long words a summary has, less those that it repeats."""
    scores: list[float] = []
    for post, summary in zip(queries, responses, strict=True):
        post_words, words = (re.findall(r"[a-z]{4,}", text.lower()) for text in (post, summary))
        scores.append(len(set(words) & set(post_words)) - (len(words) - len(set(words))))
    return scores


BUILT_IN_JUDGES = {"coverage": coverage}


def trim_query(tokens: list[int], length: int, start: int | None, end: int | None) -> list[int]:
    """The original's rule: from after the first `start` to the last `end` that fits. Empty if either is missing."""
    if start is not None:
        starts = [index for index, token in enumerate(tokens) if token in spellings(start)]
        if not starts:
            return []
        tokens = tokens[starts[0] + 1 :] or tokens
    tokens = tokens[:length]
    while end is not None and tokens and tokens[-1] not in spellings(end):
        tokens.pop()
    return tokens


def clean_text(task: str, text: str, legacy: bool = False) -> str:
    """A post or article as the original prepared it, without a closing TL;DR: because the suffix adds one."""
    import ftfy

    text = text.strip().removesuffix("TL;DR:")
    if task != "cnndm" or not legacy:
        text = ftfy.fix_text(text)
    if task == "cnndm":
        if not legacy:
            text = text.replace("``", '"').replace("''", '"').replace("`", "'")
            text = re.split(r"\(CNN\) +--", text, maxsplit=1)[-1]
        stamp = r"(UPDATED:|Last updated at).{0,50}?\d{4}\s*\.?"
        byline = r"By\s+\..{0,100}?\s\.\s"
        dateline = r"[^.\n]{0,50}\((CNN|Reuters|AP)[^)]{0,20}\)\s*(--)?|[^.\n]{0,50}\([\w .]{1,30}\)\s*--"
        text = re.sub(rf"\A(.{{0,300}}?{stamp}|{byline}|{dateline})", "", text, flags=re.DOTALL)
    return re.sub(r"\n\s*\n", "\n\n", text).strip()


def fit_query(tokens: list[int], length: int, start: int | None, end: int | None, labelled: bool) -> list[int]:
    """A post keeps its start, labelled or not. The Hub's articles have no line break to end on, and are just cut."""
    return trim_query(tokens, length, start, end if len(tokens) > length else None) or tokens[:length]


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
    trunk: Tensor | None  # (B, T, H) this process's rows only
    sources: Sequence[Tokens] = ()  # the queries as they were read
    notes: dict[str, float] = field(default_factory=dict)  # for the log

    @property
    def mask(self) -> Tensor:
        """(B, R) the tokens that count. In the paper, all do; with --stop-at-eos, those up to the end-of-text token."""
        return self.responses != PAD


def next_token(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """(B, V) -> (B,). Plain sampling at the temperature: no top-k, no top-p."""
    return pick(logprobs.exp(), uniforms)


def truncate(responses: Tensor, token: int | None, after: int) -> tuple[Tensor, Tensor]:
    """Pad what follows the first `token` at index >= `after`. Also says which rows have none."""
    if token is None:
        return responses, responses.new_zeros(len(responses), dtype=torch.bool)
    hits = torch.isin(responses, responses.new_tensor(spellings(token)))
    hits[:, :after] = False
    earlier_hits = hits.cumsum(1) - hits.long()
    return responses.masked_fill(earlier_hits > 0, PAD), ~hits.any(1)


# --- Reward training (section 2, equation 1) --------------------------------------------------------------------------


@dataclass(slots=True)
class Label:
    kind: str  # the field that holds the target: best, score or difference
    query: Tokens
    responses: list[Tokens]
    target: float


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
        self.shares_trunk = True  # with the base model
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
    totals = Totals()
    for rows, rewards in label_rewards(args, model, batch):
        loss = label_loss(batch[0].kind, rewards, targets[rows]).sum() / len(batch)
        accelerator().backward(loss)
        totals.add({"loss": loss})
    adam_step(optimizer, lr)
    return totals.over_processes()["loss"]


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
    if not scores.std(correction=0) > 0:
        raise UserError("the base model's samples score all the same or not finite, so they cannot be normalised")
    model.gain.copy_(std / scores.std(correction=0))
    model.bias.copy_(mean - model.gain * scores.mean())


def train_reward_model(args: Args, inputs: "Inputs", run: "Run", labels: "Labels") -> RewardModel:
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
        loss = reward_step(args, learner, optimizer, [labels.trained[row] for row in rows], lr)
        training.record(loss, lr)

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
            hidden = self.body.predicting(tokens, hidden.shape[1], trunk)
        return self.head(hidden)[..., 0]  # (B, R)


class ActorCritic(nn.Module):
    """All that PPO trains."""

    def __init__(self, policy: "LanguageModel", critic: Critic) -> None:
        super().__init__()
        self.policy = policy
        self.critic = critic

    def forward(self, tokens: Tensor, length: int, trunk: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability, entropy and value at each of the last `length` tokens."""
        logprobs, distributions, hidden = self.policy(tokens, length, trunk)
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
    penalized |= codec.unfinished(episodes.responses)
    scores = score(args, codec, models.scorer, episodes, truncated)
    scores[penalized] = args.penalty_score
    judge_scores = None if models.judge is None else score(args, codec, models.judge, episodes, truncated)

    # 3. Equation 2, spread over the tokens: R(x, y) = r(x, y) - beta * log(pi(y|x) / rho(y|x)).
    rewards = -kl_coef * (logprobs - ref_logprobs)
    last = episodes.mask.sum(1) - 1
    rewards[range(len(rewards)), last] += scores
    if not rewards.isfinite().all():
        raise UserError("a score or log-probability is not finite. Check the reward model, or try a lower --lr")
    return Rollout(episodes, logprobs, ref_logprobs, values, rewards, truncated, penalized, scores, judge_scores)


def whiten(values: Tensor, keep_mean: bool = False, mask: Tensor | None = None) -> Tensor:
    """To variance 1, and mean 0 unless it is kept, over the elements in `mask`."""
    counted = values if mask is None else values[mask]
    whitened = (values - counted.mean()) * torch.rsqrt(counted.var(correction=0) + 1e-8)
    return whitened + counted.mean() if keep_mean else whitened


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
    rewards = whiten(rollout.rewards, keep_mean=True, mask=mask) if args.whiten_rewards else rollout.rewards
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
            labels = collect_labels(args, inputs, run, models.policy, wanted)
            start_round(args, inputs, run, models.scorer, wanted, update)
            models.scorer = train_reward_model(args, inputs, run, labels)
    return round_metrics(run, update)


# --- The experiment ---------------------------------------------------------------------------------------------------


def reward_stage(args: Args, inputs: "Inputs", run: "Run") -> RewardModel:
    """Train on --labels, or on labels of the base model's samples, each the best of four."""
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


def start_training(args: Args, inputs: "Inputs", run: "Run", models: Models) -> "Training":
    learner = ActorCritic(models.policy, models.critic)
    models.prepared, optimizer = prepare(learner, make_adam(learner))
    return Training(args, inputs, run, models, optimizer, before_update=retrain_if_due)


def train_policy(args: Args, inputs: "Inputs", run: "Run", models: Models) -> None:
    training = start_training(args, inputs, run, models)
    for update in training.updates():
        # 1. Sample a response to each query.
        queries, uniforms = draw_batch(args, inputs.queries, update)
        episodes = sample(args, inputs.codec, models.policy, queries, uniforms, args.compile)

        # 2. Score the responses, and charge for their KL from the reference.
        rollout = make_rollout(args, inputs.codec, models, episodes, training.kl_coef)

        # 3. Update the policy and the critic.
        steps = ppo_update(args, models, training.optimizer, rollout, update)

        # 4. Adapt the KL coefficient.
        kl_coef = next_kl_coef(args, training.kl_coef, rollout.kl.mean().item())

        training.record(rollout, steps, kl_coef)


def experiment(args: Args, inputs: "Inputs", run: "Run") -> dict[str, Any]:
    """The two stages. Returns the content of summary.json."""
    models = make_models(args, inputs, scorer=inputs.reward or reward_stage(args, inputs, run))
    train_policy(args, inputs, run, models)
    return save_and_evaluate(args, inputs, run, models)


# --- Appendix ---------------------------------------------------------------------------------------------------------
#
# Machinery, the same in all four scripts; a reward script leaves the parts for policies unused. In order: errors and
# processes, tokens, reading files, queries and labels, models, sampling, scoring, optimizer steps, the run's files,
# saving models, inputs, collecting labels, bookkeeping, the command line.

# --- Errors, processes and randomness ---------------------------------------------------------------------------------

Item = TypeVar("Item")
Row = dict[str, Any]


class UserError(Exception):
    """Something the user can mend. Shown without a traceback, with exit code 2."""


@dataclass
class Process:
    """What this process knows beyond a function's arguments. `main` starts and ends with a fresh one."""

    accelerator: Accelerator | None = None
    summed: set[Tensor] = field(default_factory=set)  # the weights whose gradients DDP has summed in this step
    mid_step: bool = False  # weights have moved since the run last noted where it stands
    working_alone: bool = False  # the others are waiting in on_main
    signalled_at: float | None = None
    user_folders: set[Path] = field(default_factory=set)  # of each FILE.py
    phase_ends: dict[str, float] = field(default_factory=dict)


PROCESS = Process()


def place_in_user_code(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if Path(f.filename).parent in PROCESS.user_folders and f.filename != __file__]
    return f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""


@contextmanager
def blame(what: str, errors: Any = Exception, remedy: str = "") -> Iterator[None]:
    """Turn `errors` into a UserError that says what was being done."""
    try:
        yield
    except errors as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if not isinstance(error, UserError) and (place := place_in_user_code(error)):
            cause = f"{error!r}{place}"
        raise UserError(f"{what}: {cause}. {remedy}".strip()) from error


def say(text: str) -> None:
    if PartialState().is_main_process:
        tqdm.write(text)
        sys.stdout.flush()


def one_line(results: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:z.2f}" for name, value in results.items())


def progress(items: Sequence[Item], stage: str, done: int = 0) -> Iterable[Item]:
    # On stdout, because the launcher pipes stderr. A log file gets fewer redraws.
    hidden = not PartialState().is_main_process or not items
    pause = 0.1 if sys.stdout.isatty() else 30
    return tqdm(items, stage, done + len(items), initial=done, file=sys.stdout, disable=hidden, mininterval=pause)


def counting(items: Iterable[Item], stage: str) -> Iterable[Item]:
    """A progress bar for an unknown number of items, which appears if they take more than a second."""
    items = iter(items)
    first = list(itertools.islice(items, 1))  # a message about the file would make the bar appear
    pause = 0.1 if sys.stdout.isatty() else 30
    return tqdm(itertools.chain(first, items), stage, file=sys.stdout, delay=1, leave=False, mininterval=pause)


def clock() -> float:
    if PartialState().device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def on_signal(*_: Any) -> None:
    """Stop at once, unless weights are half updated or other processes depend on this one: then at the next chance."""
    if PROCESS.signalled_at is None:  # the launcher repeats a Ctrl-C
        PROCESS.signalled_at = time.monotonic()
        if not PROCESS.mid_step and (PartialState().num_processes == 1 or PROCESS.working_alone):
            raise KeyboardInterrupt


def wait_for(ranks: Iterable[int]) -> None:
    """Until those processes have come this far. Unlike a collective, this never times out on a download or a person."""
    if PartialState().num_processes == 1:
        return
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    calls = store.add(f"rlhf/{PartialState().process_index}", 1)
    pause = 1e-4
    while any(store.add(f"rlhf/{rank}", 0) < calls for rank in ranks):
        if PROCESS.signalled_at is not None and time.monotonic() > PROCESS.signalled_at + 10:
            raise KeyboardInterrupt
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)


def on_main(function: Callable[..., Item], *arguments: Any) -> Item:
    """Call `function` on the main process only. Every process gets its result, its UserError or its interruption."""
    if PartialState().num_processes == 1:
        return function(*arguments)
    outcome: list[Any] = [None]
    if PartialState().is_main_process:
        try:
            PROCESS.working_alone = True
            if PROCESS.signalled_at is not None and not PROCESS.mid_step:
                raise KeyboardInterrupt
            outcome = [function(*arguments)]
        except (UserError, KeyboardInterrupt) as error:
            outcome = [error]
        finally:
            PROCESS.working_alone = False
    wait_for([0])
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError | KeyboardInterrupt):
        raise outcome[0]
    return outcome[0]


def share_tensors(state: Row) -> Row:
    """The main process's `state`, sent one tensor at a time, because a pickle would hold all of them several times."""
    processes = PartialState()
    if processes.num_processes == 1:
        return state

    def send(tensor: Tensor) -> Tensor:
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=processes.device)
        if processes.is_main_process:
            buffer.copy_(tensor)
        dist.broadcast(buffer, 0)
        return tensor if processes.is_main_process else buffer.cpu()

    outline = on_main(accelerate.utils.recursively_apply, lambda tensor: tensor.to("meta"), state)
    return accelerate.utils.recursively_apply(send, state if processes.is_main_process else outline)


def sum_over_processes(*tensors: Tensor) -> None:
    """In place. Each process fills its own rows of a tensor of zeros, so the sum gives everyone the whole batch."""
    if PartialState().num_processes > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def on_any_process(condition: bool) -> bool:
    if PartialState().num_processes == 1:
        return condition
    count = torch.tensor(int(condition), device=PartialState().device)
    sum_over_processes(count)
    return bool(count)


def rng(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Randomness is derived from where it is used, so resuming or adding processes changes no draw."""
    return np.random.default_rng([seed, index, *purpose.encode()])


def seed_torch(seed: int, purpose: str, index: int = 0) -> None:
    """For LoRA's initial weights, and so that a copy which calls torch.rand is repeatable too."""
    torch.manual_seed(int(rng(seed, f"torch {purpose}", index).integers(2**63)))


# --- Tokens -----------------------------------------------------------------------------------------------------------


def pad(rows: Sequence[Tokens], left: bool = False) -> Tensor:
    width = max(1, *map(len, rows))
    padded = [[PAD] * (width - len(r)) + list(r) if left else list(r) + [PAD] * (width - len(r)) for r in rows]
    return torch.tensor(padded, device=PartialState().device)


class Mark(int):
    """A token that others can stand for: Qwen writes a full stop as "." or ".\\n", and has several end tokens."""

    spellings: list[int]

    @staticmethod
    def among(tokens: list[int]) -> "Mark":
        mark = Mark(tokens[0])
        mark.spellings = list(dict.fromkeys(tokens))
        return mark


def spellings(token: int) -> list[int]:
    return token.spellings if isinstance(token, Mark) else [token]


class Query(array):
    """A query's tokens, and what else is known about it."""

    origins: list[int]  # the hashes of the uncut texts that gave these tokens
    whole_length = 0  # before it was cut
    text: str | None = None  # with --chat, without the template
    columns: Row = {}  # those that a function asks for

    def __repr__(self) -> str:
        return repr(array("i", self))  # the digests in args.json are taken over this


def well_formed(text: str) -> str:
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())  # scraped JSON can hold half an emoji


@dataclass
class Codec:
    """The tokenizer, and the task's texts as tokens."""

    tokenizer: Any
    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)
    start: int | None = None
    end: int | None = None
    truncate: int | None = None
    eos: int | None = None  # only with --stop-at-eos
    end_tokens: list[int] = field(default_factory=list)
    marks_text_start: bool = False  # SentencePiece puts a space before a text, and takes it off again
    ready: dict[str, list[int]] = field(default_factory=dict)

    def encode_ahead(self, texts: list[str]) -> None:
        """Texts that `encode` will soon be asked for. One call for many is several times as fast."""
        options = dict(add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False)
        tokens = self.tokenizer(list(map(well_formed, texts)), **options)["input_ids"] if texts else []
        self.ready = dict(zip(texts, tokens, strict=True))

    def encode(self, text: str) -> list[int]:
        if text in self.ready:
            return list(self.ready[text])
        return self.tokenizer.encode(well_formed(text), add_special_tokens=False)

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode([t for t in tokens if t != PAD], clean_up_tokenization_spaces=False)

    def encode_continuation(self, text: str) -> list[int]:
        """As it is spelt after other text."""
        if self.marks_text_start:
            for lead in "\n", "0", "a":
                before, both = self.encode(lead), self.encode(lead + text)
                if before and both[: len(before)] == before:  # the two have not merged
                    return both[len(before) :]
        return self.encode(text)

    def decode_continuation(self, tokens: Tokens) -> str:
        if not self.marks_text_start:
            return self.decode(tokens)
        return self.decode([*self.letter, *tokens]).removeprefix(self.decode(self.letter))

    @functools.cached_property
    def letter(self) -> list[int]:
        return self.encode("a")

    @functools.cached_property
    def is_gpt2(self) -> bool:
        return self.tokenizer.convert_tokens_to_ids([".", "<|endoftext|>"]) == [13, 50256]

    def texts(self, rows: Tensor) -> list[str]:
        return [self.decode(row) for row in rows.tolist()]

    def query_text(self, query: Tokens) -> str:
        text = getattr(query, "text", None)
        return self.decode(query) if text is None else text

    def query_texts(self, episodes: Episodes) -> list[str]:
        return list(map(self.query_text, episodes.sources or episodes.queries.tolist()))

    def response_text(self, tokens: Tokens) -> str:
        """What the model wrote, without the token that ended it."""
        hidden = [PAD] if self.eos is None else [PAD, *spellings(self.eos)]
        return self.decode_continuation([token for token in tokens if token not in hidden])

    def response_texts(self, rows: Tensor) -> list[str]:
        return list(map(self.response_text, rows.tolist()))

    def unfinished(self, responses: Tensor) -> Tensor:
        """(B,) with --stop-at-eos, the responses that ran out of tokens before they ended."""
        return truncate(responses, self.eos, 0)[1]

    def prompts(self, queries: Sequence[Tokens]) -> Tensor:
        return pad([[*self.prefix, *query, *self.suffix] for query in queries], left=True)  # (B, P)

    def chat_text(self, messages: list[Row]) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def around(self, *roles: str) -> list[str]:
        """The template's own text before, between and after messages in these roles."""
        return self.chat_text([{"role": role, "content": "\ue000"} for role in roles]).split("\ue000")

    @functools.cached_property
    def template(self) -> dict[str, str]:
        start, assistant, user, end = self.around("user", "assistant", "user")
        pieces = {"start": start, "assistant": assistant, "user": user, "end": end}
        with suppress(Exception):  # some templates have no system role
            pieces["system"], pieces["after_system"], _ = self.around("system", "user")
        return pieces


def adapter_base(name: str) -> str | None:
    """The model that `name` builds on, if it is a peft adapter with no full weights beside it."""
    path = transformers.utils.find_adapter_config_file(name)
    if path is None or Path(name, "config.json").exists():
        return None
    return json.loads(Path(path).read_bytes())["base_model_name_or_path"]


def load_config(name: str) -> Any:
    base = adapter_base(name)
    return load_config(base) if base else AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    base = adapter_base(name)
    if base and not Path(name, "tokenizer_config.json").exists():
        return load_tokenizer(base)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes up an empty one
        raise UserError("it has no tokenizer. Save one beside the weights with tokenizer.save_pretrained")
    return tokenizer


def find_end_tokens(args: Args, codec: Codec, config: Any) -> list[int]:
    """All of the model's, with the one that closes an answer first."""
    found = [codec.tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    with suppress(OSError):  # not every model has one
        name = adapter_base(args.base_model) or args.base_model
        found.append(transformers.GenerationConfig.from_pretrained(name).eos_token_id)
    tokens = [int(token) for entry in found if entry is not None for token in np.ravel(entry)]
    if args.chat:
        after_answer = codec.encode_continuation(codec.template["user"].lstrip())[:1]
        added = codec.tokenizer.added_tokens_decoder
        opens_a_turn = codec.encode(codec.template["start"])
        is_closer = after_answer and after_answer[0] in added and after_answer[0] not in opens_a_turn[:2]
        tokens = after_answer + tokens if is_closer else tokens
    return [token for token in dict.fromkeys(tokens) if 0 <= token < len(codec.tokenizer)]


def find_mark(args: Args, codec: Codec, flag: str, text: str | None) -> int | None:
    """GPT-2's text is exactly one token, as in the original. Elsewhere, any token that holds the text will do."""
    if text is None:
        return None
    exact = codec.encode_continuation(text)
    tokens = exact if len(exact) == 1 else []
    if text and not codec.is_gpt2 and not args.legacy_data:
        ordinary = set(range(len(codec.tokenizer))) - set(codec.tokenizer.all_special_ids)
        tokens += [token for token in sorted(ordinary) if text in codec.decode_continuation([token])]
    if not tokens or (tokens[0] == codec.tokenizer.unk_token_id and text != codec.tokenizer.unk_token):
        raise UserError(f"{flag} {text!r} must be one token of {args.base_model}, or None.")
    return Mark.among(tokens)


def check_sizes(args: Args, codec: Codec, config: Any) -> None:
    blocks = getattr(config, "num_hidden_layers", math.inf)
    if (args.trainable_layers or 0) > blocks:
        raise UserError(f"--trainable-layers exceeds the model's {blocks} blocks. None trains all.")
    extra = len(codec.prefix) + len(codec.suffix)
    length = args.query_length + args.response_length + extra
    if length > (limit := max_positions(config)):
        raise UserError(
            f"--query-length {args.query_length} + --response-length {args.response_length} + {extra} tokens of prefix "
            f"and suffix exceed the {limit} positions of {args.base_model}. Shorten them."
        )
    # What an episode takes while its batch is held: hidden states, and tokens as lists and tensors.
    each = 4 * args.response_length * getattr(config, "hidden_size", 0) + 100 * length + 2000
    most = memory_size() // each
    for name in "batch_size", "eval_episodes", "normalize_samples":
        if getattr(args, name, 0) > most:
            raise UserError(f"{flag_of(name)} is above the limit of {most:,} episodes that fit in memory here.")


def load_codec(args: Args) -> Codec:
    with blame(f"cannot load --base-model {args.base_model}", remedy="Name a model on the Hub or a folder."):
        config = load_config(args.base_model)
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UserError(f"a {config.model_type} model is no causal language model")
        codec = Codec(load_tokenizer(args.base_model))
    twice = 2 * codec.encode("a a")
    readings = {codec.decode(twice), "".join(codec.decode([token]) for token in twice)}
    codec.marks_text_start = readings != {"a aa a"} and not args.legacy_data
    if args.chat:  # prefix and suffix go inside the user's message
        with blame(f"--chat cannot use the template of {args.base_model}", remedy="Name a chat model."):
            bare = codec.encode(codec.template["start"] + args.query_prefix + args.query_suffix + codec.template["end"])
        if len(bare) >= args.query_length:
            raise UserError(f"the chat template alone takes {len(bare)} tokens. Raise --query-length above that.")
    else:
        codec.prefix = codec.encode(args.query_prefix)
        codec.suffix = codec.encode_continuation(args.query_suffix)
    codec.start = find_mark(args, codec, "--start-text", args.start_text)
    codec.end = find_mark(args, codec, "--end-text", args.end_text)
    codec.truncate = find_mark(args, codec, "--truncate-text", args.truncate_text)
    codec.end_tokens = find_end_tokens(args, codec, config.get_text_config())
    if args.stop_at_eos:
        if not codec.end_tokens:
            raise UserError(f"--stop-at-eos needs an end-of-text token, and {args.base_model} has none.")
        codec.eos = Mark.among(codec.end_tokens)
    check_sizes(args, codec, config.get_text_config())
    return codec


# --- Reading files ----------------------------------------------------------------------------------------------------

MAX_ROW_CHARACTERS = 10_000_000  # room for a whole book
BOOK_CHARACTERS = 20_000  # a longer text is a book
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt")
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
ENCODINGS = (*UNICODE, "cp1252", "cp1251", "cp932", "gb18030")  # among more, short files are often mistaken
SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
QUERY_FIELDS = ("query", "prompt", "post", "article", "text")
TAB_HEADER = r"(?i)(.*\t)? *(query|prompt) *\t"  # spreadsheets save such tables as .txt
KNOWN_FIELD = re.compile("|".join(QUERY_FIELDS) + r"|chosen|rejected|sample\d*|best|score|difference")
NEEDS_CONVERTER = "The converter reads other layouts"


def field_name(header: str) -> str:
    return re.sub(r"[\s_-]", "", header).lower()


def download(url: str) -> Path:
    """The cached copy's name holds its size, so a truncated copy is fetched again."""
    folder = huggingface_hub.cached_assets_path("rlhf-reference", hashlib.sha256(url.encode()).hexdigest()[:16])
    for path in folder.glob("[0-9]*"):
        if path.name.partition(".")[0] == str(path.stat().st_size):
            return path
    with urllib.request.urlopen(url, timeout=30) as response:
        content = response.read()
    path = folder / f"{len(content)}{''.join(Path(url.partition('?')[0]).suffixes[-2:])}"
    partial = folder / f"partial-{secrets.token_hex(4)}"  # the runs of a sweep download at once
    partial.write_bytes(content)
    return partial.replace(path)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, encoding: str | None = None) -> str:
    import chardet

    content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    found = encoding or chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    with blame(f"it is not {found} text", (UnicodeError, LookupError), "Name its encoding with --encoding."):
        text = content.decode(found) if found else "\0"
    if "\0" in text:
        raise UserError(f"this is not a text file. Save it as JSON, CSV, Parquet or plain text. {NEEDS_CONVERTER}")
    if not re.match("(?i)utf.?8", str(found)) and not content.isascii():
        say(f"Reading {path} as {found}. If that is wrong, pass --encoding.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def json_rows(text: str) -> Iterator[Row]:
    """The items of an array, or of JSON Lines, one at a time: json.loads needs 2 GB for OpenAI's largest files."""
    decoder = json.JSONDecoder(strict=False)
    gap = re.compile(r"[\s,\ufeff]*")
    in_array = re.match(r"\s*\[", text)
    start = in_array.end() if in_array else 0
    stop = len(text.rstrip())
    for number in itertools.count(1):
        start = gap.match(text, start).end()  # type: ignore[union-attr]
        if text[start : start + 1] == "]" and start == stop - 1 if in_array else start >= stop:
            return
        with blame(f"row {number} is not valid JSON, or is nested too deeply", (ValueError, RecursionError)):
            row, end = decoder.raw_decode(text, start)
        if end - start > MAX_ROW_CHARACTERS:
            raise UserError(f"row {number} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
        start = end
        yield row if isinstance(row, dict) else {"text": row}


def csv_rows(text: str, known_field: re.Pattern[str] = KNOWN_FIELD) -> Iterator[tuple[str, Row]]:
    """The header is the line near the top that names most known fields. It also gives away the delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = io.StringIO(text)
    candidates = []
    for (skip, line), delimiter in itertools.product(enumerate(itertools.islice(lines, 20), 1), ",;\t|"):
        header = [field_name(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
        spaced = line[0] != " " and 0 < line.count(delimiter) == line.count(delimiter + " ")  # typed as "a, b, c"
        candidates.append(([name for name in header if known_field.fullmatch(name)], header, skip, delimiter, spaced))
    known, header, skip, delimiter, spaced = max(candidates, key=lambda candidate: len(candidate[0]))
    if not known or len(set(known)) < len(known):
        fault = f"no header names {' or '.join(QUERY_FIELDS)}, and each field once"
        raise UserError(f"{fault}. It starts {text[:80]!r}. {NEEDS_CONVERTER}")
    lines.seek(0)
    reader = csv.reader(itertools.islice(lines, skip, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    where = skip + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"line {where} has more fields than the header. Quote text that has a {delimiter!r}")
            row = dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
            if delimiter == ";":  # the sign of a locale with decimal commas
                row |= {name: row[name].replace(",", ".") for name in ("score", "difference") if name in row}
            repeats_header = cells and field_name(cells[0][:99]) == header[0] and list(map(field_name, cells)) == header
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield f"line {where}", row
            where = skip + reader.line_num + 1
    except csv.Error as error:
        fault = f"has a stray quote, or a cell above the limit of {MAX_ROW_CHARACTERS:,} characters"
        raise UserError(f"line {where} {fault} ({error})") from error


def as_a_sheet(table: list[tuple[str, Row]], columns: Sequence[str] = QUERY_FIELDS) -> list[tuple[str, Row]]:
    """What only the whole table shows: a closing total, prompts written once for several rows, cells of token ids."""
    rows = [row for _, row in table]
    column = next((name for name in columns if rows and name in rows[0]), None)
    if column is None:
        return table
    first = next((index for index, row in enumerate(rows) if row[column].strip()), len(rows))
    gaps = [index for index in range(first, len(rows)) if not rows[index][column].strip()]
    is_rated_text = column == "text" and "score" in rows[0] and "sample" not in rows[0]
    if is_rated_text and re.fullmatch(r"(?i) *((grand )?total|sum|average|mean):? *", rows[-1][column]):
        say(f"Leaving out {table[-1][0]}, which seems to be the sheet's {rows[-1][column]!r} and no rating.")
        return table[:-1]
    if len(gaps) >= max(2, len(rows) / 10) and not is_rated_text:  # fewer are more likely to be slips
        for index in gaps:
            rows[index][column] = rows[index - 1][column]
        say(f"{len(gaps)} empty {column} cells, from {table[gaps[0]][0]} on, are read as the {column} above them.")
    names = [name for name in rows[0] if name == column or re.fullmatch(r"chosen|rejected|sample\d*", name)]
    all_lists = all(re.fullmatch(r"\[\d+(, ?\d+)*\]", row[name]) for row in rows for name in names)
    if all_lists and any(max(json.loads(row[column])) >= 256 for row in rows):  # lower ids are single bytes
        for row in rows:
            row |= {name: json.loads(row[name]) for name in names}
    return table


def without_licence(text: str) -> str:
    """Of each Project Gutenberg book in `text`, what lies between its START and END lines."""
    before, *books = re.split(r"(?m)^\*\*\* ?START OF TH.*", text)
    return "\n\n".join(re.split(r"(?m)^\*\*\* ?END OF TH.*", book)[0] for book in books or [before])


def passages(text: str) -> list[str]:
    """The paragraphs of hard-wrapped text; otherwise its lines."""
    paragraphs = re.split(r"\n\s*\n", without_licence(text).strip())
    blocks = [[line.strip() for line in paragraph.split("\n")] for paragraph in paragraphs]
    breaks = [pair for block in blocks for pair in itertools.pairwise(block)]
    mid_sentence = sum(len(above) > 30 and above[-1] not in ".?!" and below[:1].islower() for above, below in breaks)
    is_wrapped = len(blocks) > 1 and mid_sentence > len(breaks) / 2
    found = [" ".join(block) for block in blocks] if is_wrapped else [line for block in blocks for line in block]
    if max(map(len, found)) > MAX_ROW_CHARACTERS:
        raise UserError(f"a line or paragraph is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
    return found


def numbered(rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {field_name(key): value for key, value in row.items()}


def file_rows(path: Path, plain_text: bool, encoding: str | None, table: Any) -> Iterable[tuple[str, Row]]:
    if suffix_of(path) == ".parquet":
        from pyarrow.parquet import ParquetFile

        return numbered(row for batch in ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
    text = read_text(path, encoding)
    if not text or text.isspace():
        raise UserError("the file is empty")
    if re.match(r'\s*(\{\s*"|\[\s*[{"\[\]])', text) or suffix_of(path) in (".json", ".jsonl"):
        return numbered(json_rows(text))
    if plain_text and suffix_of(path) not in (".csv", ".tsv") and not re.match(TAB_HEADER, text):
        parts = passages(text)
        is_book = len(text) > BOOK_CHARACTERS and len(parts) < len(re.findall(r"(?m)^.", text)) / 2  # hard-wrapped
        return numbered({"query": part} | ({"book": path} if is_book else {}) for part in parts)
    return table(text) if table else as_a_sheet(list(csv_rows(text)))


def data_files(folder: Path, split: str) -> list[Path]:
    """A folder's data files. Where they are named after splits, those of one split."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    files = [path for path in files if not any(part[0] in ".~" for part in path.relative_to(folder).parts)]
    kept = [path for path in files if suffix_of(path) in SUFFIXES and not re.match("(?i)readme|licen", path.name)]

    def named(words: str) -> list[Path]:
        return [path for path in kept if re.search(rf"(^|[\W_])({words})[\W_\d]", str(path.relative_to(folder)))]

    if split or named(SPLITS["train"]):
        kept = named(SPLITS.get(split or "train", re.escape(split)))
    if left_out := [str(path.relative_to(folder)) for path in files if path not in kept]:
        say(f"Reading {len(kept)} files of {folder}, but not these {len(left_out)}: {left_out[:5]}")
    return kept


def data_set_rows(name: str, config: str, split: str) -> Iterable[Row]:
    import datasets

    datasets.disable_progress_bars()
    if Path(name, "state.json").exists():  # from save_to_disk
        return datasets.load_from_disk(name)
    if Path(name, "dataset_dict.json").exists():
        return datasets.load_from_disk(str(Path(name, split or "train")))
    with blame("cannot be fetched", remedy="The flag also takes a local file; --preset small needs none."):
        return datasets.load_dataset(name, config or None, split=split or "train", streaming=True)


def read_rows(
    source: str, plain_text: bool = False, encoding: str | None = None, table: Any = None
) -> Iterator[tuple[str, Row]]:
    """Each row of a source, with its place for error messages. `table` is another way to read a CSV file's text."""
    with blame("cannot be fetched", remedy="The flag also takes a local file; --preset small needs none."):
        path = download(source) if re.match("https?://", source) else Path(source).expanduser()
    if path.is_file():
        yield from file_rows(path, plain_text, encoding, table)
        return
    name, config, split, *_ = (str(path), "", "") if path.is_dir() else f"{source}::".split(":")
    folder = Path(name).expanduser()
    card = folder / "README.md"
    is_data_set = (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()
    is_data_set |= folder.is_dir() and (bool(config) or (card.exists() and b"\nconfigs:" in card.read_bytes()))
    is_on_hub = not folder.is_dir() and suffix_of(path) not in SUFFIXES and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    if is_data_set or is_on_hub:
        yield from numbered(data_set_rows(os.path.expanduser(name), config, split))
        return
    matches = (Path(match) for match in sorted(glob.glob(str(path), recursive=True)))
    files = data_files(folder, split) if folder.is_dir() else [match for match in matches if match.is_file()]
    if not files:
        raise UserError("the folder has no data file" if folder.is_dir() else "there is no such file")
    for file in files:
        with blame(str(file)):
            yield from ((f"{file}, {where}", row) for where, row in file_rows(file, plain_text, encoding, table))


# --- Queries and labels -----------------------------------------------------------------------------------------------

OPENAI_PAD = 50259
LABELS_MIRROR = "vwxyzjn/lm-human-preferences"


@dataclass
class Labels:
    trained: list[Label]
    held_out: list[Label]
    skipped: Counter[str]  # by reason

    def counts(self) -> dict[str, int]:
        counts = {"trained": len(self.trained), "held_out": len(self.held_out), "skipped": self.skipped.total()}
        return {"read": sum(counts.values()), **counts}


class NoUsableLabel(UserError):
    """Every row was skipped."""


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def pointed_columns(row: Row) -> tuple[str, str] | None:
    """The columns that chosen and rejected name, where they hold "A" and "B" beside "response A" and "response B"."""
    others = [name for name in row if name not in ("chosen", "rejected", *QUERY_FIELDS)]
    if len(others) < 2 or not all(isinstance(row[name], str | int) for name in ("chosen", "rejected")):
        return None
    chosen, rejected = (field_name(str(row[name])[:40]) for name in ("chosen", "rejected"))
    pairs = [(name, name.removesuffix(chosen) + rejected) for name in others if chosen and name.endswith(chosen)]
    pairs = [(one, other) for one, other in pairs if rejected and other in others and other != one]
    return max(pairs, key=lambda pair: sum(len(str(row[name])) for name in pair), default=None)  # not model_a


def standard_layout(row: Row, chat: bool = False) -> Row:
    """Rewrite a row in the layout of OpenAI's 2019 labels: query, then sample0, sample1, ... and best."""
    if isinstance(row.get("info"), dict):  # summarize-from-feedback; a scored summary ends with a line break
        samples = {f"sample{i}": summary["text"] + "\n" for i, summary in enumerate(row.get("summaries", []))}
        row = {**row["info"], **samples, "best": row["choice"]} if samples else row["info"]
    if chat and is_messages(row.get("messages")) and row["messages"][-1].get("role") != "assistant":
        row = row | {"query": row["messages"]}
    if "score" in row and "sample" not in row and row.keys() & QUERY_FIELDS == {"text"}:
        row = row | {"sample": row["text"], "query": ""}  # a rating of a text with no prompt
    if "score" in row and "sample" in row and not row.keys() & {*QUERY_FIELDS, "question", "instruction", "messages"}:
        row = row | {"query": ""}
    if not row.keys() & QUERY_FIELDS:
        fault = f"it has none of the fields {', '.join(QUERY_FIELDS)}, only {list(row)[:10]}"
        raise UserError(f"{fault}. {NEEDS_CONVERTER}")
    query = next((row[name] for name in QUERY_FIELDS if row.get(name) is not None), None)
    if "chosen" in row and "rejected" in row:
        if columns := pointed_columns(row):
            raise UserError(f"chosen and rejected seem to point at the columns {columns}. {NEEDS_CONVERTER}")
        pair = [row["chosen"], row["rejected"]]
        pair = [x[0]["content"] if chat and is_messages(x) and len(x) == 1 else x for x in pair]
        row = {"sample0": pair[0], "sample1": pair[1], "best": 0, "ordered": True}
    if is_messages(row.get("sample0")) or (is_messages(query) and not chat):
        raise UserError(f"it has chat messages, which only a prompt may have, and only with --chat. {NEEDS_CONVERTER}")
    return {**row, "query": query}


@functools.cache
def gpt2_codec() -> Codec:
    return Codec(AutoTokenizer.from_pretrained("openai-community/gpt2"))


def gpt2_ids(value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(x) is int and (0 <= x <= 50256 or x == OPENAI_PAD) for x in value):
        raise UserError(f"{str(value)[:60]!r} is neither text nor a list of GPT-2 token ids. {NEEDS_CONVERTER}")
    return [token for token in value if token != OPENAI_PAD]


def to_text(value: Any, clean: Callable[[str], str] = str) -> str:
    """A field holds text or GPT-2 token ids."""
    if isinstance(value, str | int | float | None):
        return clean("" if value is None else str(value))
    return gpt2_codec().decode(gpt2_ids(value))


def to_tokens(codec: Codec, value: Any, clean: Callable[[str], str] = str) -> list[int]:
    return gpt2_ids(value) if isinstance(value, list) and codec.is_gpt2 else codec.encode(to_text(value, clean))


def to_number(name: str, value: Any) -> float:
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"the comma in {name} {text!r} may mark decimals or thousands. Use a decimal point")
    with blame(f"{name} must be a number", ValueError):
        number = float(text.replace(",", "."))
    if not math.isfinite(number):
        raise UserError(f"{name} is {number}")
    return number


def to_messages(codec: Codec, text: str) -> list[Row]:
    """A user's message, or the messages of a text that has been through the chat template already."""
    template = codec.template
    if not template["end"].strip() or not text.rstrip().endswith(template["end"].rstrip()):
        if any(token in codec.end_tokens for token in codec.encode(text)):
            raise UserError("the prompt holds special tokens, but not this model's whole template. Give plain text")
        return [{"role": "user", "content": text}]
    text = text.rstrip().removesuffix(template["end"].rstrip())

    def after(opening: str, text: str) -> str:
        """A file may lack the start of an opening: its start token, or the default system message."""
        return next(text.removeprefix(opening[i:]) for i in range(len(opening) + 1) if text.startswith(opening[i:]))

    messages = []
    if not text.startswith(template["start"]) and template.get("after_system", "\ue000") in text:
        system, rest = after(template["system"], text).split(template["after_system"], 1)
        if template["assistant"] not in system:
            messages.append({"role": "system", "content": system})
            text = template["start"] + rest
    for exchange in after(template["start"], text).split(template["user"]):
        for role, content in zip(("user", "assistant"), exchange.split(template["assistant"], 1), strict=False):
            messages.append({"role": role, "content": content})
    return messages


def text_hash(tokens: Tokens) -> int:
    return int(hashlib.sha256(str(tuple(tokens)).encode()).hexdigest()[:16], 16)


def as_query(tokens: Tokens, whole: Tokens) -> Query:
    query = Query("i", tokens)
    query.origins = [text_hash(whole)]
    query.whole_length = len(whole)
    return query


def chat_query(args: Args, codec: Codec, messages: list[Row]) -> Query:
    """To fit --query-length, the oldest exchanges go, then the end of the longest message. The template stays whole."""
    if not all(isinstance(x.get("role"), str) and isinstance(x.get("content"), str) for x in messages):
        raise UserError(f"each message needs a role and a text as its content. {NEEDS_CONVERTER}")
    if messages[-1]["role"] == "assistant":
        raise UserError(f"the prompt's last message is the assistant's. {NEEDS_CONVERTER}")
    messages = copy.deepcopy(messages)

    def render() -> list[int]:
        last = messages[-1] | {"content": args.query_prefix + messages[-1]["content"] + args.query_suffix}
        return codec.encode(codec.chat_text([*messages[:-1], last]))

    tokens = whole = render()
    while len(tokens) > args.query_length and messages[-1]["content"]:
        turns = [index for index, message in enumerate(messages) if message["role"] != "system"]
        if len(turns) > 2:
            del messages[turns[0] : turns[2]]
        else:
            longest = max(messages, key=lambda message: len(message["content"]))
            content = codec.encode(longest["content"])
            keep = max(len(content) - (len(tokens) - args.query_length), len(content) // 2)
            longest["content"] = codec.decode(content[:keep]).rstrip("\ufffd")[: len(longest["content"]) - 1]
        tokens = render()
    query = as_query(tokens if messages[-1]["content"].strip() else [], whole)
    transcript = "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
    query.text = transcript if len(messages) > 1 else messages[0]["content"]
    return query


@functools.lru_cache(2048)
def cleaned(task: str, text: str, legacy: bool) -> str:
    return clean_text(task, text, legacy) if legacy else clean_text(task, text)


def make_query(args: Args, codec: Codec, value: Any, labelled: bool) -> Query:
    """A query from a field of a file. It is empty if the field is of no use."""

    def clean(text: str) -> str:
        return cleaned(args.task, text, args.legacy_data)

    if args.chat:
        messages = value if is_messages(value) else to_messages(codec, to_text(value))
        if not is_messages(value):
            messages[-1]["content"] = clean(messages[-1]["content"])
        return chat_query(args, codec, messages)
    whole = to_tokens(codec, value, clean)
    return as_query(fit_query(whole, args.query_length, codec.start, codec.end, labelled), whole)


def make_response(args: Args, codec: Codec, value: Any, continues: bool) -> list[int]:
    """With --stop-at-eos it ends as a sampled one does, because that is where the reward model is read."""
    if args.chat:
        tokens = codec.encode_continuation(to_text(value).lstrip(" "))
    elif continues and codec.marks_text_start:
        tokens = codec.encode_continuation(to_text(value))
    else:
        tokens = to_tokens(codec, value)
    if tokens and codec.eos is not None and tokens[-1] not in spellings(codec.eos):
        tokens.append(int(codec.eos))
    return tokens


def are_its_tokens(codec: Codec, sampled: Any, query: Any, responses: list[Any]) -> bool:
    """Our labels.jsonl keeps the sampled tokens, which their text does not always encode back to."""
    if not isinstance(sampled, list) or len(sampled) != len(responses) + 1 or not isinstance(query, str):
        return False
    pairs = zip(sampled[1:], responses, strict=True)
    return all(text in (codec.response_text(tokens), codec.decode(tokens)) for tokens, text in pairs)


def parse_label(args: Args, codec: Codec, row: Row, cut: Counter[str]) -> Label | str:
    """A label, or the reason to skip the row. `cut` counts what was too long, and keeps the greatest lengths."""
    names = list(itertools.takewhile(row.__contains__, (f"sample{i}" for i in itertools.count())))
    if "best" in row and len(names) > 1:
        kind = "best"
    elif "difference" in row and len(names) == 2:
        kind = "difference"
    elif "score" in row and "sample" in row:
        kind = "score"
        names = ["sample"]
    else:
        raise UserError(
            f"the fields {list(row)[:10]} are no known layout. Beside the query, give chosen and rejected; sample0, "
            f"sample1, ... and best (from 0); sample and score; or sample0, sample1 and difference. {NEEDS_CONVERTER}"
        )
    if row[kind] is None or not str(row[kind]).strip():
        return "without a winner or score"
    target = to_number(kind, row[kind])
    if kind == "best" and target not in range(len(names)):
        raise UserError(f"best is {target:g} but must be 0 to {len(names) - 1}. If it counts from 1, subtract 1")

    texts = [row[name] for name in names]
    no_prompt = kind == "score" and not str(row["query"] or "").strip() and not args.legacy_data
    sampled: Any = row.get("sampledtokens")
    if are_its_tokens(codec, sampled, row["query"], texts) and (args.chat or codec.decode(sampled[0]) == row["query"]):
        whole, *responses = sampled
        query = as_query(fit_query(whole, args.query_length, codec.start, codec.end, labelled=True), whole)
        if args.chat and len(whole) <= args.query_length and codec.decode(whole) != row["query"]:
            query.text = row["query"]
        elif args.chat:  # it lacks the template, or would lose a part of it
            query = make_query(args, codec, row["query"], labelled=True)
    else:
        responses = [make_response(args, codec, text, continues=not no_prompt) for text in texts]
        query = as_query([], responses[0]) if no_prompt else make_query(args, codec, row["query"], labelled=True)
    if not (query or no_prompt) or not all(responses):
        return "empty query or response"

    # A text without a prompt stands for a query and its response together.
    room = args.response_length + (args.query_length if no_prompt else 0)
    cut["queries"] += 0 < len(query) < query.whole_length
    cut["responses"] += sum(len(response) > room for response in responses)
    cut["all responses"] += len(responses)
    cut["longest query"] = max(cut["longest query"], query.whole_length if query else 0)
    cut["longest response"] = max(cut["longest response"], max(map(len, responses)) - room + args.response_length)
    kept: list[Tokens] = [array("i", response[:room]) for response in responses]  # a ninth of a list's memory
    if len(kept) > 1 and all(response == kept[0] for response in kept):
        return "responses equal within --response-length"
    return Label(kind, query, kept, target)


def split_key(query: Tokens) -> tuple[int, ...]:
    """Queries with the same tokens are on the same side. A rating without a prompt goes by its text."""
    return tuple(query) or (PAD, *getattr(query, "origins", ()))


def held_out_queries(args: Args, queries: Iterable[Tokens], labels: Labels | None = None) -> set[tuple[int, ...]]:
    """Chosen by a hash of the uncut text, so that every stage, seed and length agrees. Never all of them.

    A query that one of `labels` also has, however each was cut, is on that label's side.
    """
    sides: dict[Any, bool] = {}
    if labels is not None and not args.legacy_data:
        for side, group in (True, labels.held_out), (False, labels.trained):
            sides |= {key: side for x in group for key in (split_key(x.query), *getattr(x.query, "origins", ()))}
    origins: dict[tuple[int, ...], list[int]] = {}
    for query in queries:
        known = () if args.legacy_data else getattr(query, "origins", ())
        origins.setdefault(split_key(query), []).extend(known or [text_hash(query)])
    held_out = set()
    for key, hashes in origins.items():
        given = [sides[name] for name in (key, *hashes) if name in sides]
        if all(given) if given else hashes[0] >> 32 < args.held_out_fraction * 2**32:
            held_out.add(key)
    return set() if len(held_out) == len(origins) else held_out


def encoded_ahead(args: Args, codec: Codec, rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """The same rows, with their texts tokenized a thousand rows at a time."""
    rows = iter(rows)
    while chunk := list(itertools.islice(rows, 1 if args.chat else 1000)):
        texts = []
        for name, value in (entry for _, row in chunk for entry in row.items()):
            if isinstance(value, str) and len(value) < 5000 and KNOWN_FIELD.fullmatch(name):
                texts.append(cleaned(args.task, value, args.legacy_data) if name in QUERY_FIELDS else value)
        codec.encode_ahead([] if args.chat else texts)
        yield from chunk
    codec.encode_ahead([])


def report_labels(args: Args, labels: Labels, cut: Counter[str], winners: Counter[float]) -> None:
    report = "Labels: {read} read, {trained} to train on, {held_out} held out by query, {skipped} skipped"
    reasons = "".join(f"; {count} {reason}" for reason, count in labels.skipped.items())
    say(report.format(**labels.counts()) + reasons + ".")
    if cut["queries"] or cut["responses"]:
        say(f"Cut to --query-length: {cut['queries']} queries. Cut to --response-length: {cut['responses']} responses.")
    count = len(labels.trained[0].responses)
    if 2 * max(count * cut["queries"], cut["responses"]) > cut["all responses"]:
        say(f"Warning: most labels are cut, so the reward model sees only a part of them. {fitting_flags(args, cut)}")
    if winners.total() >= 10 and len(winners) == 1:
        say(f"Warning: sample{next(iter(winners)):g} wins every label. Is that intended?")
    if 0 not in winners and (1 - 1 / count) ** winners.total() < 0.001:
        say("Warning: best is never 0, so it seems to count from 1. It must count from 0.")


def fitting_flags(args: Args, cut: Counter[str]) -> str:
    query_length = max(args.query_length, cut["longest query"])
    response_length = max(args.response_length, cut["longest response"])
    return f"All would fit in --query-length {query_length} --response-length {response_length}."


def read_labels(
    args: Args, codec: Codec, rows: Iterable[tuple[str, Row]], held_out: set[tuple[int, ...]] | None = None
) -> Labels:
    """`held_out` gives the held-out queries where they have been chosen already."""
    labels: list[Label] = []
    skipped, cut, winners = Counter[str](), Counter[str](), Counter[float]()
    for where, row in counting(encoded_ahead(args, codec, rows), "Reading labels"):
        with blame(where):
            row = standard_layout(row, args.chat)
            label = parse_label(args, codec, row, cut)
            if isinstance(label, str):
                skipped[label] += 1
                continue
            if labels and (label.kind, len(label.responses)) != (labels[0].kind, len(labels[0].responses)):
                raise UserError("its label type or number of samples differs from the first row's")
        labels.append(label)
        if label.kind == "best" and "ordered" not in row and "labeler" not in row:  # a person wrote the index
            winners[label.target] += 1
    if not labels:
        remedy = f". {fitting_flags(args, cut)}" if cut["responses"] else ""
        raise NoUsableLabel(f"none of {skipped.total()} labels is usable: {dict(skipped)}{remedy}")
    if held_out is None or all(split_key(label.query) in held_out for label in labels):
        held_out = held_out_queries(args, (label.query for label in labels))
    trained = [label for label in labels if split_key(label.query) not in held_out]
    skipped += Counter({"beyond --num-labels": len(trained) - args.num_labels})
    result = Labels(trained[: args.num_labels], [x for x in labels if split_key(x.query) in held_out], skipped)
    report_labels(args, result, cut, winners)
    return result


def is_book(row: Row) -> bool:
    return row.keys() & QUERY_FIELDS == {"text"} and isinstance(row["text"], str) and len(row["text"]) > BOOK_CHARACTERS


def book_windows(args: Args, source: str, rows: Iterable[tuple[str, Row]]) -> Iterable[tuple[str, Row]]:
    """Stretches of text from random places in all the books, across paragraphs, as the original took its queries."""
    width = 8 * args.query_length  # characters: room for the end of a sentence, and for a query after it

    def books() -> Iterator[str]:
        for path, group in itertools.groupby((row for _, row in rows), lambda row: row.get("book")):
            if isinstance(path, Path):  # a file, in paragraphs
                yield "\n".join(row["query"] for row in group)
            else:
                yield from ("\n".join(passages(to_text(standard_layout(row)["query"]))) for row in group)

    def windows() -> Iterator[tuple[float, str]]:
        for number, book in enumerate(counting(books(), "Reading books")):
            generator = rng(0, "book", number)  # not the seed, so that runs share their held-out queries
            for start in range(int(generator.integers(width)), len(book), width):  # no overlap, so nothing leaks
                yield generator.random(), book[start : start + width]

    chosen = ({"query": text} for _, text in heapq.nsmallest(args.max_queries, windows()))
    if (path := windows_cache(args, source)) is None:
        return numbered(chosen)
    with atomic(path) as partial:
        partial.write_text("".join(json.dumps(row) + "\n" for row in chosen))
    return numbered(read_jsonl(path))


def windows_cache(args: Args, source: str) -> Path | None:
    """The books of a Hub data set are gigabytes, so they are read only once."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.:-]+", source) or Path(source.partition(":")[0]).exists():
        return None
    folder = huggingface_hub.cached_assets_path("rlhf-reference", "books", source)
    return folder / f"{args.max_queries}x{args.query_length}.jsonl"


def query_rows(args: Args, source: str) -> Iterator[tuple[str, Row]]:
    """A book is split into paragraphs, or into windows where --start-text will find a sentence's start in them."""
    wants_windows = args.start_text is not None and not args.legacy_data
    if wants_windows and (cached := windows_cache(args, source)) and cached.exists():
        yield from numbered(read_jsonl(cached))
        return
    rows = read_rows(source, plain_text=True, encoding=args.encoding)
    first = list(itertools.islice(rows, 1))
    if wants_windows and first and (is_book(first[0][1]) or isinstance(first[0][1].get("book"), Path)):
        yield from book_windows(args, source, itertools.chain(first, rows))
        return
    for where, row in itertools.chain(first, rows):
        yield from ((where, row | {"text": part}) for part in passages(row["text"])) if is_book(row) else [(where, row)]


def pick_columns(row: Row, wanted: dict[str, bool]) -> Row:
    for name, required in wanted.items():
        if required and field_name(name) not in row:
            raise UserError(f"a function takes {name}, but the only columns are {', '.join(row)}")
    return {name: row[field_name(name)] for name in wanted if field_name(name) in row}


def read_queries(args: Args, codec: Codec, source: str) -> list[Tokens]:
    wanted = wanted_columns(args)
    queries: dict[tuple[bytes, str], Query] = {}
    counts = Counter[str]()
    for where, row in counting(encoded_ahead(args, codec, query_rows(args, source)), "Reading queries"):
        with blame(where):
            value = standard_layout(row, args.chat)["query"] or row.get("text")
            query = make_query(args, codec, value, labelled=False)
            if wanted:
                query.columns = pick_columns(row, wanted)
        counts["read"] += 1
        counts["unusable"] += not query
        counts["cut"] += 0 < len(query) < query.whole_length
        counts["longest query"] = max(counts["longest query"], query.whole_length)
        if query:
            kept = queries.setdefault((query.tobytes(), repr(query.columns)), query)
            kept.origins += query.origins if kept is not query else []
        if len(queries) == args.max_queries:
            break
    report = (
        f"{counts['read']} read, {counts['cut']} cut, {counts['read'] - counts['unusable'] - len(queries)} repeats and "
        f"{counts['unusable']} skipped as empty or without --start-text or --end-text"
    )
    if not queries:
        raise UserError(f"no usable query: {report}")
    say(f"Queries: {len(queries)} kept; {report}.")
    if 2 * counts["cut"] > counts["read"] and args.start_text is None:
        say(f"Warning: most queries are cut, which leaves {len(queries)} different ones. {fitting_flags(args, counts)}")
    return list(queries.values())


# --- Models: precision and matrix products ----------------------------------------------------------------------------


def mixed_precision() -> str:
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # set by the launcher's --mixed_precision


def autocast(enabled: bool = True, device: str = "") -> torch.autocast:
    """Compiled code names the device, because not every version of the compiler can trace PartialState."""
    dtype = torch.float16 if mixed_precision() == "fp16" else torch.bfloat16
    return torch.autocast(device or PartialState().device.type, dtype, enabled=enabled and mixed_precision() != "no")


@functools.cache
def prefers_onednn() -> bool:
    """On an AMD CPU with AVX-512, oneDNN multiplies matrices twice as fast as MKL, which `@` calls."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def cpu_matmul(left: Tensor, right: Tensor) -> Tensor:
    needs_derivative = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if prefers_onednn() and left.dtype == torch.float32 and left.numel() and not needs_derivative:
        # The operator that torch.compile uses. The public one copies the weight in every call.
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


class CpuProduct(torch.autograd.Function):
    """`inputs @ weight`, or `inputs @ weight.T`, and its gradients, by whichever library is faster."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.transpose = transpose
        if prefers_onednn() or not transpose or (len(inputs) > 32 and len(weight) < 2**14):
            return cpu_matmul(inputs, weight.T if transpose else weight)
        # For few rows or a whole vocabulary, MKL is faster on some CPUs with the weight on the left, in small pieces.
        return torch.cat([(piece @ inputs.T).T for piece in weight.split(2048)], 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        inputs_gradient = weight_gradient = None
        if ctx.needs_input_grad[0]:
            inputs_gradient = cpu_matmul(upstream, weight if ctx.transpose else weight.T)
        if ctx.needs_input_grad[1]:
            left, right = (upstream, inputs) if ctx.transpose else (inputs, upstream)
            weight_gradient = cpu_matmul(left.T, right.contiguous())
        return inputs_gradient, weight_gradient, None


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, transpose: bool = False) -> Tensor:
    if not inputs.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight if transpose else weight.T, bias)
    outputs = CpuProduct.apply(inputs.reshape(-1, inputs.shape[-1]), weight, transpose)
    return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], outputs.shape[-1])


class CpuConv1D(Conv1D):
    """GPT-2's linear layer, through `product`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return product(inputs, self.weight, self.bias)


class CpuLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return product(inputs, self.weight, self.bias, transpose=True)


class Fp32Linear(nn.Linear):
    """For every head, also in mixed precision: GPT-2's logits are near -100, where bf16 has steps of 0.5."""

    held: Tensor | None = None  # the padded weight, for as long as one `decode` takes

    def padded(self) -> Tensor:
        """CUDA has slow kernels for an odd vocabulary size."""
        spare = -self.out_features % 64 if self.weight.is_cuda and self.out_features > 64 and self.bias is None else 0
        return F.pad(self.weight, (0, 0, 0, spare)) if spare else self.weight

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.padded() if self.held is None else self.held
        with autocast(False, inputs.device.type):
            outputs = product(inputs.to(weight.dtype), weight, self.bias, transpose=True)
        return outputs if len(weight) == self.out_features else outputs[..., : self.out_features]


def use_our_layers(model: nn.Module, output_layer: nn.Module | None) -> None:
    """Put the three classes above in place of the layers that they equal. The weights stay the same objects."""
    for name, layer in list(model.named_modules()):
        with torch.device("meta"):
            twin: nn.Module
            if type(layer) is nn.Linear and (layer is output_layer or layer.weight.is_cpu):
                twin = (Fp32Linear if layer is output_layer else CpuLinear)(layer.in_features, layer.out_features)
            elif type(layer) is Conv1D and layer.weight.is_cpu:
                twin = CpuConv1D(layer.nf, layer.nx)
            else:
                continue
        twin.weight, twin.bias = layer.weight, layer.bias
        model.set_submodule(name, twin)


# --- Models: loading, copying and adapters ----------------------------------------------------------------------------


def max_positions(config: Any) -> float:
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return limit if limit > 0 else math.inf


def classifier_class(config: Any) -> Any:
    """The one of transformers, or for a family that has none, the one that transformers would build."""
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    body: Any = transformers.MODEL_MAPPING[type(config)]
    family = body.__base__
    name = family.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), {"__module__": family.__module__})


def load_pretrained(auto_class: Any, name: str) -> Any:
    """In fp32, without dropout, pickles or remote code, with no weight left at random and any adapter merged in."""
    if base := adapter_base(name):
        import peft

        transformers.utils.cached_file(name, "adapter_model.safetensors")  # or peft would look for a pickle
        adapted = peft.PeftModel.from_pretrained(load_pretrained(auto_class, base), name)
        return adapted.merge_and_unload().requires_grad_(True).eval()
    config = load_config(name)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function in one kernel
    if auto_class is AutoModelForSequenceClassification:
        auto_class = classifier_class(config)
    options = dict(dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True)
    # Otherwise transformers asks the Hub to convert a model that has only pickles, which opens a pull request on it.
    with accelerate.utils.patch_environment(DISABLE_SAFETENSORS_CONVERSION="true"):
        model, info = auto_class.from_pretrained(name, config=config, **options)
    if info["missing_keys"]:
        raise UserError(f"it is no {type(model).__name__}: it has no weights for {min(info['missing_keys'])}")
    if has_adapter(model):  # it lay beside the full weights
        model = merged(model).requires_grad_(True)
    model.to(PartialState().device)
    use_our_layers(model, model.get_output_embeddings())
    return model.eval()


def clone(model: Any) -> Any:
    """A copy whose frozen weights use the original's memory. A plain deep copy would first duplicate them."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in frozen})


def freeze_except(model: nn.Module, part: nn.Module) -> None:
    """Nothing is ever unfrozen."""
    for weight in set(model.parameters()) - set(part.parameters()):
        weight.requires_grad_(False)


def find_blocks(model: Any) -> list[nn.Module]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(next((stack for stack in stacks if len(stack) == count), []))


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PeftModel. The adapters are layers of that model, so they stay."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_adapter(model: nn.Module) -> bool:
    return any(hasattr(layer, "get_base_layer") for layer in model.modules())


def add_lora(args: Args, model: Any) -> Any:
    """Adapters on every linear layer of the trainable blocks. They start at zero, so the model computes as before."""
    import peft

    blocks = nn.ModuleList(find_blocks(model)[-(args.trainable_layers or 0) :])
    layers = {layer for layer in blocks.modules() if isinstance(layer, nn.Linear | Conv1D)}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        r=args.lora_rank or 0,
        lora_alpha=args.lora_alpha,  # type: ignore[arg-type]
        target_modules=[name for name, layer in model.named_modules() if layer in layers],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers),
    )
    seed_torch(args.seed, "lora")
    with blame(f"--lora-rank cannot adapt {args.base_model}"):
        return unwrapped(peft.get_peft_model(model, config)).eval()


def merged(model: Any) -> Any:
    """`model` as plain transformers has it: a copy on the CPU with the adapters added to the weights, if it has any."""
    if not has_adapter(model):
        return model
    twin = clone(unwrapped(model)).cpu()
    for name, layer in list(twin.named_modules()):
        if hasattr(layer, "unload_and_optionally_merge_module"):  # such as a layer in peft's modules_to_save
            twin.set_submodule(name, layer.unload_and_optionally_merge_module(True, True, None))
        elif hasattr(layer, "get_base_layer"):
            for weight in layer.get_base_layer().parameters():
                weight.data = weight.data.clone()  # peft merges in place, and the other models share this memory
            layer.merge()
            twin.set_submodule(name, layer.get_base_layer())
    for trace in "peft_config", "_hf_peft_config_loaded":
        vars(twin).pop(trace, None)
    return twin


# --- Models: the plain path and the fast one --------------------------------------------------------------------------
#
# The plain path is the model's own forward pass. The fast one calls its blocks directly, so that it can skip padding,
# share a query among its responses and reuse a frozen trunk. It runs only where a check shows that the two agree.


def call_plainly(model: Any, tokens: Tensor, new: int | None = None, **options: Any) -> Any:
    """The model's own forward pass, on the `new` last tokens. It gets those options that it names."""
    model = unwrapped(model)
    real = tokens != PAD
    start = 0 if new is None else tokens.shape[1] - new
    options = {"position_ids": (real.cumsum(1) - 1).clamp(min=0)[:, start:], "use_cache": False} | options
    accepted = {name: options[name] for name in options.keys() & inspect.signature(model.forward).parameters}
    with autocast(device=tokens.device.type):
        return model(input_ids=tokens[:, start:].clamp(min=0), attention_mask=real.long(), **accepted)


@dataclass
class Layout:
    """Where each token stands and what it sees. In sampling, also where its key and value go in the cache."""

    positions: Tensor  # (B, T)
    mask: Tensor  # (B, 1, T, T)
    real: Tensor  # (B, T) not padding
    cache: dict[int, list[Tensor]] | None = None
    slots: Tensor | None = None

    def __post_init__(self) -> None:
        # On a GPU, finding the real tokens would make the host wait.
        self.kept = self.real.flatten().nonzero()[:, 0] if self.real.is_cpu and not self.real.all() else None

    def pack(self, tensor: Tensor) -> Tensor:
        """(B, T, ...) -> (1, real tokens, ...), so that no work but attention's is spent on padding."""
        return tensor if self.kept is None else tensor.flatten(0, 1).index_select(0, self.kept)[None]

    def unpack(self, tensor: Tensor) -> Tensor:
        if self.kept is None:
            return tensor
        zeros = tensor.new_zeros(self.real.numel(), *tensor.shape[2:])
        return zeros.index_copy_(0, self.kept, tensor[0]).unflatten(0, self.real.shape)

    def window(self, slots: Tensor, cache: dict[int, list[Tensor]]) -> "Layout":
        return Layout(self.positions[:, slots], self.mask[:, :, slots], self.real[:, slots], cache, slots)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Fused attention with a cache that is allocated once, so that every decode step has the same shapes."""
        query, key, value = (self.unpack(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value))
        if self.cache is not None and self.slots is not None:
            if module.layer_idx not in self.cache:
                stores = [part.new_zeros(*part.shape[:2], self.mask.shape[-1], part.shape[-1]) for part in (key, value)]
                for store in stores:
                    torch._dynamo.mark_static_address(store)  # lets a CUDA graph write to it
                self.cache[module.layer_idx] = stores
            keys, values = self.cache[module.layer_idx]
            key = keys.index_copy_(2, self.slots, key)
            value = values.index_copy_(2, self.slots, value)
        return self.pack(sdpa_attention_forward(module, query, key, value, self.mask, **options)[0])


def branches_of(tokens: Tensor, start: int, length: int) -> Tensor:
    """(T,) 0 for the query, which ends at `start`, then a number for each response of `length` tokens."""
    return ((torch.arange(tokens.shape[1], device=tokens.device) - start) // length + 1).clamp(min=0)


def make_layout(tokens: Tensor, branches: Tensor | None = None) -> Layout:
    """Causal, with padding invisible. Branch 0 is the query; tokens on other branches see only it and their own."""
    real = tokens != PAD
    index = torch.arange(tokens.shape[1], device=tokens.device)
    visible = index[:, None] >= index  # (T, T)
    if branches is not None:
        visible &= (branches == 0) | (branches[:, None] == branches)
    mask = visible & real[:, None, :] | (index[:, None] == index)  # padding sees itself, or its softmax would be NaN
    return Layout(mask.sum(-1) - 1, mask[:, None], real)  # a token's position is the number that it sees before it


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Any:
    """What the blocks call. The work is the layout's, so several copies of this script can share the registry."""
    if (layout := options.pop("layout", None)) is None:  # the plain path
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return layout.attend(module, query, key, value, **options), None


@contextmanager
def probing(model: nn.Module) -> Iterator[Tensor]:
    """For comparing two paths: true fp32 and no dropout. Gives one text whole, padded on the left, and on the right."""
    modes = {module: module.training for module in model.modules()}
    precision = torch.get_float32_matmul_precision()
    text = [1, 5, 2, 7, 3, 9, 4, 6]
    try:
        model.eval()
        torch.set_float32_matmul_precision("highest")
        with torch.no_grad(), accelerate.utils.patch_environment(ACCELERATE_MIXED_PRECISION="no"):
            yield pad([text, [PAD] * 3 + text[:5], text[:5]]).to(next(model.parameters()).device)
    finally:
        torch.set_float32_matmul_precision(precision)
        for module, mode in modes.items():
            module.training = mode


def mismatch(found: Tensor, truth: Tensor, tokens: Tensor) -> float:
    """The largest relative error of a real token's vector, against that in `truth`, the unpadded text's."""
    real = tokens != PAD
    expected = truth[real.cumsum(1)[real] - 1]
    errors = (found[real] - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return errors.nan_to_num(math.inf).max().item()


class Body(nn.Module):
    """A transformer without its output layer, split into a trunk, frozen with --trainable-layers, and the top."""

    def __init__(self, model: Any, trainable_layers: int | None, length: int | None = None) -> None:
        """`length` is the most tokens that it will read, if that is known."""
        super().__init__()
        self.model = model = unwrapped(model)
        self.is_gpt2 = model.config.model_type == "gpt2"
        norms = [getattr(model, name, None) for name in ("ln_f", "final_layer_norm", "norm")]
        self.norm = next(filter(None, norms), nn.Identity())
        blocks = find_blocks(model)
        split = len(blocks) - (trainable_layers or len(blocks))
        self.trunk_blocks = nn.ModuleList(blocks[:split])
        self.top_blocks = nn.ModuleList(blocks[split:])
        self.reuses_trunk = trainable_layers is not None
        if trainable_layers is not None:
            if not blocks:
                raise UserError("its blocks cannot be found. Pass --trainable-layers None")
            freeze_except(model, self.top_blocks)
        model.get_input_embeddings().padding_idx = None  # the pad id is often end-of-text, which must be trained
        self.why_plain = ""
        with probing(model) as tokens:
            truth = model(input_ids=tokens[:1]).last_hidden_state[0]
            self.width: int = truth.shape[-1]
            rounding = mismatch(call_plainly(model, tokens).last_hidden_state, truth, tokens)
            if rounding > 1e-2:
                raise UserError("its output for a token depends on padding or on later tokens")
            tolerance = min(1e-4 + 4 * rounding, 1e-3)  # SmolLM2 differs from itself by 1e-4 in another batch shape
            self.why_plain = self.try_fast_path(tokens, truth, length or math.inf, tolerance)

    def try_fast_path(self, tokens: Tensor, truth: Tensor, length: float, tolerance: float) -> str:
        """Why it does not apply, or nothing."""
        config = self.model.config
        windows = [getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")]
        if any(window and window < min(length, max_positions(config)) for window in windows):
            return "it attends within a window"
        if config._attn_implementation not in ("sdpa", "rlhf"):
            return "it has attention of its own"
        transformers.AttentionInterface.register("rlhf", attention)
        transformers.AttentionMaskInterface.register("rlhf", sdpa_mask)
        config._attn_implementation = "rlhf"
        with suppress(Exception):  # blocks take and return all kinds of things
            layout = make_layout(tokens)
            cache: dict[int, list[Tensor]] = {}
            pieces = []
            for slots in torch.arange(8, device=tokens.device).split([4, 1, 3]):
                window = layout.window(slots, cache)
                pieces.append(self.top(self.trunk(tokens[:, slots], window), window))
            cached = torch.cat(pieces, 1)
            whole = torch.cat([pieces[0], self(tokens, 4)], 1)
            if max(mismatch(cached, truth, tokens), mismatch(whole, truth, tokens)) <= tolerance:
                return ""
        config._attn_implementation = "sdpa"
        return "its forward pass does more than run its blocks in turn"

    @property
    def fast(self) -> bool:
        return not self.why_plain and not self.model.training  # in training mode, the model has its own dropout

    @property
    def frozen_trunk(self) -> bool:
        """Whether the trunk's output may be kept and reused. A copy of this script may have unfrozen a part of it."""
        if not self.reuses_trunk or not self.fast:
            return False
        above = {*self.top_blocks.parameters(), *self.norm.parameters()}
        return not any(weight.requires_grad and weight not in above for weight in self.model.parameters())

    def run(self, blocks: nn.ModuleList, hidden: Tensor, layout: Layout) -> Tensor:
        hidden = layout.pack(hidden)
        positions = layout.pack(layout.positions)
        rotary = {} if self.is_gpt2 else {"position_embeddings": self.model.rotary_emb(hidden, positions)}
        with autocast(device=hidden.device.type):
            for block in blocks:
                hidden = block(hidden, attention_mask=layout.mask, layout=layout, **rotary)
        return layout.unpack(hidden)

    def trunk(self, tokens: Tensor, layout: Layout) -> Tensor:
        hidden = self.model.get_input_embeddings()(tokens.clamp(min=0))
        if self.is_gpt2:
            hidden = self.model.drop(hidden + self.model.wpe(layout.positions))
        return self.run(self.trunk_blocks, hidden, layout)

    def top(self, trunk: Tensor, layout: Layout) -> Tensor:
        return self.norm(self.run(self.top_blocks, trunk, layout))

    def forward(self, tokens: Tensor, last: int, trunk: Tensor | None = None, branches: Tensor | None = None) -> Tensor:
        """The final states of the `last` tokens. No others are read, so the top block's MLP skips them."""
        if not self.fast and branches is None:
            return call_plainly(self.model, tokens).last_hidden_state[:, -last:].float()
        layout = make_layout(tokens, branches)
        if trunk is None or not self.frozen_trunk:
            trunk = self.trunk(tokens, layout)
        mlp = self.top_blocks[-1].get_submodule("mlp")
        skipped = (0, 0, tokens.shape[1] - last, 0)
        with (
            mlp.register_forward_pre_hook(lambda _, inputs: layout.unpack(inputs[0])[:, -last:].contiguous()),
            mlp.register_forward_hook(lambda _, inputs, output: layout.pack(F.pad(output, skipped))),
        ):
            return self.top(trunk, layout)[:, -last:]

    def is_group(self, prompts: Tensor, trunk: Tensor | None) -> bool:
        """Whether the rows have the same prompt, as in GRPO, so that one pass over it will do."""
        may_share = self.fast and trunk is None and prompts.is_cpu and len(prompts) > 1
        return may_share and bool((prompts == prompts[0]).all() and (prompts != PAD).any())

    def predicting(self, tokens: Tensor, length: int, trunk: Tensor | None = None) -> Tensor:
        """The (B, R, H) states that predict the last `length` tokens."""
        prompts, responses = tokens[:, :-length], tokens[:, -length:-1]
        if length > 1 and self.is_group(prompts, trunk):
            row = torch.cat([prompts[0], responses.flatten()])[None]
            states = self(row, 1 + responses.numel(), branches=branches_of(row, prompts.shape[1], length - 1))[0]
            return torch.cat([states[:1].expand(len(tokens), 1, -1), states[1:].unflatten(0, responses.shape)], 1)
        return self(tokens[:, :-1], length, None if trunk is None else trunk[:, :-1])

    def last_states(self, tokens: Tensor, count: int, length: int, trunk: Tensor | None = None) -> Tensor:
        """(B, N, H) the state at each response's last token. A row is a query, then `count` responses of `length`."""
        start = tokens.shape[1] - count * length
        responses = tokens[:, start:].unflatten(1, (count, length))  # (B, N, R)
        if count == 1 and self.is_group(tokens[:, :start], trunk):
            row = torch.cat([tokens[0, :start], responses.flatten()])[None]
            return self.last_states(row, len(tokens), length).transpose(0, 1)
        if self.fast:  # the responses share one pass over their query
            hidden = self(tokens, count * length, trunk, branches_of(tokens, start, length))
        else:
            queries = tokens[:, None, :start].expand(-1, count, -1)
            hidden = self(torch.cat([queries, responses], 2).flatten(0, 1), length)
        last = (responses != PAD).sum(-1) - 1  # (B, N)
        return hidden.reshape(*responses.shape, -1).take_along_dim(last[..., None, None], 2)[:, :, 0]


class LanguageModel(nn.Module):
    def __init__(self, model: Any, trainable_layers: int | None, temperature: float, length: int | None = None) -> None:
        super().__init__()
        self.model = model = unwrapped(model)
        self.body = Body(model.base_model, trainable_layers, length)
        self.temperature = temperature
        if trainable_layers is not None:
            freeze_except(model, self.body.top_blocks)
        # The cache's keyword differs among families and versions of transformers, and a wrong one is ignored.
        keywords = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in keywords), "")
        with probing(model) as tokens:
            if self.body.fast and not self.has_bare_output_layer(tokens[:1]):
                self.body.why_plain = "it scales or caps its logits"
            if not self.cache_works(tokens):
                self.cache_name = ""

    def has_bare_output_layer(self, tokens: Tensor) -> bool:
        """Whether the logits are that layer's output on the final state, also where they are large."""

        def enlarge(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
            return logits * (100 / logits.abs().amax(-1, keepdim=True).detach()) + logits

        layer = self.model.get_output_embeddings()
        with layer.register_forward_hook(enlarge):
            truth = self.model(input_ids=tokens).logits[0]
            states = self.body.model(input_ids=tokens).last_hidden_state
            return mismatch(layer(states), truth, tokens) <= 1e-4

    def cache_works(self, tokens: Tensor) -> bool:
        if self.body.fast:  # which has a cache of its own; to be safe, the plain path then does without
            return False
        with suppress(Exception):
            _, _, cache = self.plain_pass(tokens[:2, :6], 1, use_cache=True)
            _, _, cache = self.plain_pass(tokens[:2, :7], 1, use_cache=True, cache=cache)
            cache.reorder_cache(tokens.new_tensor([1]))
            cached, _, _ = self.plain_pass(tokens[1:2], 1, use_cache=True, cache=cache)
            return torch.allclose(cached, self.plain_pass(tokens[1:2], 1)[0], atol=1e-3)
        return False

    def plain_pass(self, tokens: Tensor, last: int, use_cache: bool = False, cache: Any = None) -> tuple[Any, ...]:
        """What follows each of the `last` tokens: (B, last, V) log-probabilities, the states behind them, the cache."""
        options = {"logits_to_keep": last, "use_cache": use_cache, self.cache_name: cache}
        states: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            output = call_plainly(self.model, tokens, None if cache is None else last, **options)
        logprobs = (output.logits[:, -last:].float() / self.temperature).log_softmax(-1)
        return logprobs, states[0][:, -last:].float(), output.get(self.cache_name)

    def logprobs(self, hidden: Tensor) -> Tensor:
        """(..., H) -> (..., V), on the fast path."""
        layer = self.model.get_output_embeddings()
        with autocast(False, hidden.device.type):
            if getattr(layer, "bias", True) is None:  # then the states can be divided, which are far fewer numbers
                return layer(hidden.float() / self.temperature).log_softmax(-1)
            return (layer(hidden) / self.temperature).log_softmax(-1)

    def forward(self, tokens: Tensor, length: int, trunk: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For the last `length` tokens: their log-probabilities, the distributions, and the states behind them."""
        if self.body.fast:
            hidden = self.body.predicting(tokens, length, trunk)
            distributions = self.logprobs(hidden)  # (B, R, V)
        else:
            distributions, hidden, _ = self.plain_pass(tokens[:, :-1], length)
        chosen = tokens[:, -length:]
        logprobs = distributions.gather(2, chosen.clamp(min=0)[..., None])[..., 0]
        return logprobs.masked_fill(chosen == PAD, 0), distributions, hidden


def memory_size() -> int:
    """Of the device, or what this process may use."""
    if PartialState().device.type == "cuda":
        return torch.cuda.get_device_properties(PartialState().device).total_memory
    cap = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1
    return min(psutil.virtual_memory().total, cap) if cap > 0 else psutil.virtual_memory().total


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc returns a large tensor's pages to the kernel, which must then clear them again for every gradient."""
    if platform.libc_ver()[0] != "glibc" or PartialState().device.type != "cpu":
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max = -1, -4  # their numbers in malloc.h
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 2**26)
        libc.mallopt(mmap_max, 2**16)
        libc.malloc_trim(0)


def suitable_rows(length: int) -> int:
    """A power of two that makes about 512 tokens on a CPU, or 256 for each GiB of a GPU."""
    tokens = memory_size() / 2**22 if PartialState().device.type == "cuda" else 512
    return 2 ** max(0, round(math.log2(tokens / length)))


def micro_batches(
    tokens: Tensor, size: int, trunk: Tensor | None = None, among: Tensor | None = None, trim: bool = True
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """This process's rows, their tokens and their trunk states, grouped by length so that little is padding."""
    state = PartialState()
    rows = torch.arange(len(tokens), device=tokens.device)[state.process_index :: state.num_processes]
    if among is not None:
        rows = rows[torch.isin(rows, among)]
    padding, order = (tokens[rows] != PAD).int().argmax(1).sort(stable=True)
    for group, skip in zip(rows[order].split(size), (padding[::size] * trim).tolist(), strict=False):
        yield group, tokens[group, skip:], None if trunk is None else trunk[group, skip:]


# --- Sampling ---------------------------------------------------------------------------------------------------------

CPU_TRUNK_BYTES = 2**27  # a batch whose trunk states would take more computes them again instead


def draw(seed: int, purpose: str, episodes: range, pool: Sequence[Tokens], length: int) -> tuple[list[Tokens], Tensor]:
    """Each episode's query, and two uniform numbers in (0, 1] for each of its tokens."""
    generators = [rng(seed, purpose, episode) for episode in episodes]
    queries = [pool[int(generator.integers(len(pool)))] for generator in generators]
    uniforms = np.stack([1 - generator.random((length, 2), np.float32) for generator in generators])
    return queries, torch.from_numpy(uniforms).to(PartialState().device)  # (B, R, 2)


def draw_batch(args: Any, pool: Sequence[Tokens], update: int, group_size: int = 1) -> tuple[list[Tokens], Tensor]:
    """The draws of one update. Each `group_size` episodes in a row share a query."""
    episodes = range(update * args.batch_size, (update + 1) * args.batch_size)
    queries, uniforms = draw(args.seed, "episode", episodes, pool, args.response_length)
    return [queries[row - row % group_size] for row in range(len(queries))], uniforms


def invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cdf = weights.cumsum(-1)
    return (cdf < uniform[:, None] * cdf[:, -1:]).sum(-1)


def pick(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a group of 256 tokens, then a token in it. In one CDF over all V, rounding would often change the draw."""
    groups = F.pad(probs, (0, -probs.shape[1] % 256)).view(len(probs), -1, 256)
    group = invert_cdf(groups.sum(-1), uniforms[:, 0])
    return 256 * group + invert_cdf(groups.take_along_dim(group[:, None, None], 1)[:, 0], uniforms[:, 1])


def decode_step(model: LanguageModel, hidden: Tensor, uniforms: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """Sample a token from the last hidden state, and feed it in."""
    logprobs = model.logprobs(hidden[:, 0])
    token = next_token(logprobs, uniforms)[:, None]
    trunk = model.body.trunk(token, layout)
    return token, logprobs.gather(1, token), trunk, model.body.top(trunk, layout)


@functools.cache
def compiled_decoder(model: LanguageModel, shape: torch.Size) -> tuple[Callable[..., Any], dict[int, list[Tensor]]]:
    """The step and its cache, kept together because a CUDA graph is tied to the cache's address."""
    return torch.compile(decode_step, mode="reduce-overhead", dynamic=False, fullgraph=True), {}


def rows_to_keep(token: Tensor, eos: int | None) -> Tensor | None:
    """The rows that have not just ended, if any has."""
    if eos is None:
        return None
    going = ~torch.isin(token[:, 0], token.new_tensor(spellings(eos)))
    return None if going.all() else going.nonzero()[:, 0]


def cache_rows(cache: dict[int, list[Tensor]], rows: Tensor) -> dict[int, list[Tensor]]:
    return {layer: [store[rows] for store in stores] for layer, stores in cache.items()}


def decode(
    model: LanguageModel, tokens: Tensor, uniforms: Tensor, compiled: bool, eos: int | None = None
) -> list[Tensor]:
    """For the last R places of `tokens`: the responses, log-probabilities and states; and the trunk's for all."""
    count, length, _ = uniforms.shape
    start = tokens.shape[1] - length
    responses = tokens.new_zeros(count, length)
    logprobs = uniforms.new_zeros(count, length)
    states = uniforms.new_zeros(count, length, model.body.width)
    trunks = uniforms.new_zeros(*tokens.shape, model.body.width)
    step, cache = compiled_decoder(model, tokens.shape) if compiled else (decode_step, {})
    layout = make_layout(tokens)
    slots = torch.arange(tokens.shape[1], device=tokens.device)
    live = torch.arange(count, device=tokens.device)

    # Equal prompts, as in a group or a label, are read once. A compiled step's cache has to keep its shape.
    distinct, source = (tokens, live) if compiled else tokens.unique_consecutive(dim=0, return_inverse=True)
    window = make_layout(distinct).window(slots[:start], cache)
    trunk = model.body.trunk(distinct[:, :start], window)
    trunks[:, :start] = trunk[source]
    hidden = model.body.top(trunk, window)[source, -1:].clone(memory_format=torch.contiguous_format)
    if len(distinct) < count:
        cache = cache_rows(cache, source)

    for t, slot in enumerate(slots[start:].split(1)):
        states[live, t] = hidden[:, 0].float()
        token, logprob, trunk, hidden = step(model, hidden, uniforms[live, t], layout.window(slot, cache))
        responses[live, t] = token[:, 0]
        logprobs[live, t] = logprob[:, 0]
        trunks[live, start + t] = trunk[:, 0].float()
        if compiled:  # a graph reuses its outputs, and cannot drop rows
            hidden = hidden.clone()
        elif (kept := rows_to_keep(token, eos)) is not None:
            if not len(kept):
                break
            live, hidden = live[kept], hidden[kept]
            layout = Layout(layout.positions[kept], layout.mask[kept], layout.real[kept])
            cache = cache_rows(cache, kept)
    return [responses, logprobs, states, trunks]


def decode_plainly(model: LanguageModel, tokens: Tensor, uniforms: Tensor, eos: int | None) -> list[Tensor]:
    """As `decode`, without the trunk."""
    count, length, _ = uniforms.shape
    start = tokens.shape[1] - length
    tokens = tokens.clone()
    logprobs = uniforms.new_zeros(count, length)
    states = uniforms.new_zeros(count, length, model.body.width)
    live = torch.arange(count, device=tokens.device)
    cache = None
    for t in range(length):
        distribution, hidden, cache = model.plain_pass(tokens[live, : start + t], 1, bool(model.cache_name), cache)
        token = next_token(distribution[:, 0], uniforms[live, t])[:, None]
        tokens[live, start + t] = token[:, 0]
        logprobs[live, t] = distribution[:, 0].gather(1, token)[:, 0]
        states[live, t] = hidden[:, 0]
        if (kept := rows_to_keep(token, eos)) is not None:
            if not len(kept):
                break
            live = live[kept]
            if cache is not None:
                cache.reorder_cache(kept)
    return [tokens[:, start:], logprobs, states]


@contextmanager
def holding_output_layer(model: LanguageModel) -> Iterator[None]:
    """Pad its weight once, not for every token."""
    layer = model.model.get_output_embeddings()
    if isinstance(layer, Fp32Linear):
        layer.held = layer.padded().detach()
    try:
        yield
    finally:
        layer.held = None


@torch.no_grad()
def sample(
    args: Args, codec: Codec, model: LanguageModel, queries: Sequence[Tokens], uniforms: Tensor, compiled: bool = False
) -> Episodes:
    """A response to each query, of as many tokens as `uniforms` has, or with --stop-at-eos up to its end."""
    count, length, _ = uniforms.shape
    compiled = compiled and model.body.fast
    prompts = codec.prompts(queries)
    if compiled:  # one shape for every update
        longest = len(codec.prefix) + args.query_length + len(codec.suffix)
        prompts = F.pad(prompts, (longest - prompts.shape[1], 0), value=PAD)
    tokens = F.pad(prompts, (0, length))
    responses = tokens.new_zeros(count, length)
    logprobs = uniforms.new_zeros(count, length)
    hidden = uniforms.new_zeros(count, length, model.body.width)
    room = memory_size() // 16 if tokens.is_cuda else CPU_TRUNK_BYTES
    keeps_trunk = model.body.frozen_trunk and 4 * tokens.numel() * model.body.width <= room
    trunk = uniforms.new_zeros(*tokens.shape, model.body.width) if keeps_trunk else None

    # Autocast is around the whole loop, so that the weights are cast once.
    with autocast(), nullcontext() if compiled else holding_output_layer(model):
        for rows, part, _ in micro_batches(tokens, 8 * args.rows_per_pass, trim=not compiled):
            if model.body.fast:
                outputs = decode(model, part, uniforms[rows], compiled, codec.eos)
            else:
                outputs = decode_plainly(model, part, uniforms[rows], codec.eos)
            responses[rows], logprobs[rows], hidden[rows] = outputs[:3]
            if trunk is not None:
                trunk[rows, -part.shape[1] :] = outputs[3]
    sum_over_processes(responses, logprobs)
    responses, _ = truncate(responses, codec.eos, 0)
    logprobs[responses == PAD] = 0
    PROCESS.phase_ends["sampling"] = clock()
    tokens = torch.cat([prompts, responses], 1)
    return Episodes(pad(queries, left=True), tokens, responses, logprobs, hidden, trunk, queries)


@torch.no_grad()
def policy_outputs(args: Args, policy: LanguageModel, episodes: Episodes) -> tuple[Tensor, Tensor]:
    """The responses' log-probabilities, and the states behind them, as the training pass will compute them."""
    if mixed_precision() == "no":
        return episodes.logprobs.clone(), episodes.hidden
    # The decode kernels round differently, which would move the first epoch's ratio from 1.
    logprobs = torch.zeros_like(episodes.logprobs)
    hidden = torch.zeros_like(episodes.hidden)
    for rows, tokens, trunk in micro_batches(episodes.tokens, args.rows_per_pass, episodes.trunk):
        logprobs[rows], _, hidden[rows] = policy(tokens, logprobs.shape[1], trunk)
    sum_over_processes(logprobs)
    return logprobs, hidden


def write_queries(args: Args, codec: Codec, base: LanguageModel) -> list[Tokens]:
    """The base model's continuations of OPENINGS. They ignore the seed, so that runs share their held-out queries."""
    count = min(args.max_queries, WRITTEN_QUERIES)
    openings = [codec.encode(text)[: args.query_length] for text in OPENINGS.split("|")]
    writer = copy.copy(base)
    writer.temperature = 0.9  # colder text is mostly repeats
    queries: list[tuple[int, ...]] = []
    for start in progress(range(0, count, 128), "Writing queries"):
        starts, uniforms = draw(0, "query", range(count)[start : start + 128], openings, args.query_length)
        uniforms = uniforms[:, : max(1, args.query_length - min(map(len, openings)))]
        for text in codec.texts(sample(args, Codec(codec.tokenizer), writer, starts, uniforms).tokens):
            words = text.partition(codec.tokenizer.eos_token or "\0")[0].split()
            queries.append(tuple(codec.encode(" ".join(words))[: args.query_length]))
    kept: list[Tokens] = [query for query in dict.fromkeys(queries) if len(query) >= 0.75 * args.query_length]
    if not kept:
        raise UserError(f"{args.base_model} wrote no usable query. Give --queries FILE.")
    if args.chat:
        return [chat_query(args, codec, [{"role": "user", "content": codec.decode(query)}]) for query in kept]
    return kept


# --- Scoring ----------------------------------------------------------------------------------------------------------

TextScorer = Callable[[list[str], list[str]], list[float]]
Scorer = RewardModel | TextScorer
BLANK_LOG_ODDS = -10.0  # a sentiment classifier finds a run of line breaks positive
RUN_INFO = "run_info"  # a labeler's parameter of this name is not a column


def is_blank(text: str) -> bool:
    return not any(character.isalnum() for character in re.sub(r"<\|\w+\|>|</?s>|<eos>", "", text))


@functools.cache
def import_file(path: Path, source: bytes) -> ModuleType:
    """As Python would import it, so that it finds its siblings and a process pool finds it."""
    name = path.stem
    found = importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    if name in sys.modules or (found is not None and found.origin != str(path)):  # the name is taken
        name += "_" + hashlib.sha256(bytes(path) + source).hexdigest()[:8]
    PROCESS.user_folders.add(path.parent)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def load_function(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not callable(function := getattr(import_file(path, path.read_bytes()), name, None)):
        raise UserError(f"{file} defines no function {name!r}")
    return function


def further_parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Those after the first two, and whether each is required."""
    further = list(inspect.signature(function).parameters.values())[2:]
    return {p.name: p.default is p.empty for p in further if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def function_flags(args: Args) -> dict[str, str]:
    """The settings that name a FILE.py:NAME."""
    specs = {name: getattr(args, name, None) for name in ("reward", "judge", "labeler")}
    return {name: spec for name, spec in specs.items() if spec and (".py:" in spec or name == "labeler")}


def wanted_columns(args: Args) -> dict[str, bool]:
    """The columns of --queries that the run's functions take, and whether each is required."""
    wanted: dict[str, bool] = {}
    for name, spec in function_flags(args).items():
        with blame(f"cannot load --{name} {spec}", remedy="Give FILE.py:NAME."):
            parameters = further_parameters(load_function(spec))
        wanted |= {name: required or wanted.get(name, False) for name, required in parameters.items()}
    wanted.pop(RUN_INFO, None)
    return wanted


def columns_for(function: Callable[..., Any], queries: Sequence[Tokens]) -> Row:
    rows = [query.columns if isinstance(query, Query) else {} for query in queries]
    names = [name for name in further_parameters(function) if any(name in row for row in rows)]
    return {name: [copy.deepcopy(row.get(name)) for row in rows] for name in names}


@dataclass
class FunctionScorer:
    """Calls a user's function on the main process, with the whole batch, and checks what comes back."""

    spec: str
    function: Callable[..., Any]
    role: str = "score"  # under which its parts are logged

    def __call__(self, queries: list[str], responses: list[str]) -> list[float]:
        return [sum(values) for values in zip(*on_main(self.parts, queries, responses, ()).values(), strict=True)]

    def parts(self, queries: list[str], responses: list[str], sources: Sequence[Tokens]) -> dict[str, list[float]]:
        """A plain list of scores is one part, without a name."""
        try:
            result = self.function(list(queries), list(responses), **columns_for(self.function, sources))
            if isinstance(result, list) and result and all(isinstance(entry, dict) for entry in result):
                result = {name: [entry.get(name) for entry in result] for name in set().union(*result)}
            parts = result if isinstance(result, dict) and result else {"": result}
            lists = {name: part.tolist() if hasattr(part, "tolist") else list(part) for name, part in parts.items()}
        except Exception as error:
            fault = f"{self.spec} failed with {error!r}{place_in_user_code(error)}"
            raise UserError(f"{fault}. It must return a number for each response.") from error
        for scores in lists.values():
            if not isinstance(scores, list) or len(scores) != len(responses):
                raise UserError(f"{self.spec} must return a list of length {len(responses)}, not {str(result)[:60]!r}.")
            for value, text in zip(scores, responses, strict=True):
                if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
                    raise UserError(f"{self.spec} returned {value!r}, not a finite number, for the response {text!r}.")
        return {str(name): list(map(float, lists[name])) for name in sorted(lists, key=str)}


def function_scorer(spec: str, function: Callable[..., Any]) -> TextScorer:
    return FunctionScorer(spec, function)


def classifier_scorer(args: Args, model: Any, tokenizer: Any) -> TextScorer:
    if model.config.num_labels > 2:
        raise UserError(f"it has {model.config.num_labels} outputs; a scorer needs one or two")
    tokenizer.padding_side = "right"
    tokenizer.truncation_side = "left"  # a long text keeps its response
    limit = min(tokenizer.model_max_length, max_positions(model.config), 100_000)
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)  # RoBERTa counts from there
    can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
    offset = getattr(model.config, "score_offset", 0.0)
    is_ours = hasattr(model.config, "trained_for")
    is_chat = args.chat and bool(tokenizer.chat_template)
    options = dict(padding=can_pad, truncation=True, max_length=limit, add_special_tokens=not (is_ours or is_chat))
    adds_start = options["add_special_tokens"] and tokenizer.bos_token_id in tokenizer.encode("")

    def as_text(query: str, response: str) -> str:
        messages = [{"role": "user", "content": query}, {"role": "assistant", "content": response}]
        if is_chat and is_ours:  # as the sampled tokens read
            return Codec(tokenizer).chat_text(messages[:1]) + response + tokenizer.eos_token * args.stop_at_eos
        if is_chat:
            return tokenizer.apply_chat_template(messages, tokenize=False)
        text = query + "\n" * args.chat + response + (tokenizer.eos_token if is_ours and args.stop_at_eos else "")
        return text.removeprefix(tokenizer.bos_token) if adds_start else text

    @torch.no_grad()
    def classify(queries: list[str], responses: list[str]) -> list[float]:
        state = PartialState()
        texts = list(map(as_text, queries, responses))
        scores = torch.zeros(len(texts), device=state.device)
        mine = sorted(range(state.process_index, len(texts), state.num_processes), key=lambda row: len(texts[row]))
        size = args.rows_per_pass if can_pad else 1
        for rows in (mine[start : start + size] for start in range(0, len(mine), size)):
            batch = tokenizer([texts[row] for row in rows], return_tensors="pt", **options)
            logits = model(**batch.to(state.device)).logits
            scores[rows] = logits[:, 0] + offset if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        sum_over_processes(scores)
        if model.config.num_labels == 2:
            scores[[row for row, response in enumerate(responses) if is_blank(response)]] = BLANK_LOG_ODDS
        return scores.tolist()

    return classify


def as_reward_model(args: Args, classifier: Any, base: LanguageModel) -> RewardModel:
    """One of ours, with the policy's vocabulary: it reads the sampled tokens, and reuses the trunk if that is equal."""
    embedding = classifier.get_input_embeddings()
    embedding.weight = nn.Parameter(embedding.weight[: len(base.model.get_input_embeddings().weight)])  # no pad token
    if args.lora_rank and getattr(args, "critic_from_reward", False):
        classifier = add_lora(args, classifier)
    layers = args.trainable_layers and min(args.trainable_layers, classifier.config.num_hidden_layers)
    model = RewardModel(Body(classifier.base_model, layers, args.query_length + args.response_length), rng(0, "unused"))
    model.head.weight.data = classifier.score.weight.data
    model.bias.data += classifier.config.score_offset

    def frozen(body: Body) -> list[nn.Parameter]:
        """Without the final norm's bias, into which the reward's own was folded."""
        return [w for w in body.parameters() if not w.requires_grad and w is not getattr(body.norm, "bias", None)]

    ours, theirs = frozen(model.body), frozen(base.body)
    model.shares_trunk = len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
    model.body.reuses_trunk &= model.shares_trunk
    if model.shares_trunk:
        for weight, original in zip(ours, theirs, strict=True):
            weight.data = original.data
    return model


def load_scorer(args: Args, codec: Codec, base: LanguageModel, flag: str, spec: str) -> Scorer:
    if spec in BUILT_IN_JUDGES:
        return function_scorer(spec, BUILT_IN_JUDGES[spec])
    with blame(f"cannot load {flag} {spec}", remedy="Give a saved reward model, a classifier or FILE.py:NAME."):
        if ".py:" in spec:
            return FunctionScorer(spec, load_function(spec), "judge" if flag == "--judge" else "score")
        spec = str(Path(spec, "reward_model")) if Path(spec, "reward_model").is_dir() else spec
        classifier = load_pretrained(AutoModelForSequenceClassification, spec)
        tokenizer = load_tokenizer(spec)
        trained_for = getattr(classifier.config, "trained_for", {})
        if other := {name: value for name, value in trained_for.items() if value != getattr(args, name, value)}:
            say(f"Warning: {flag} {spec} was trained for another task format: {other}.")
        if classifier.config.num_labels == 2:
            classes = classifier.config.id2label
            say(f"{flag} counts the class {classes[1]!r} as good, and {classes[0]!r} as bad.")
        if not trained_for or not codec.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
            return classifier_scorer(args, classifier, tokenizer)
        if max_positions(classifier.config) < args.query_length + args.response_length:
            raise UserError("it has fewer positions than --query-length + --response-length")
        return as_reward_model(args, classifier, base)


@torch.no_grad()
def score(args: Args, codec: Codec, scorer: Scorer, episodes: Episodes, responses: Tensor) -> Tensor:
    """(B,) scores of the bare queries with `responses`, which are the episodes' own, perhaps truncated."""
    scores = episodes.logprobs.new_zeros(len(responses))
    if isinstance(scorer, RewardModel):
        tokens = torch.cat([episodes.queries, responses], 1)
        trunk = episodes.trunk if scorer.shares_trunk and not codec.prefix and not codec.suffix else None
        trunk = None if trunk is None else trunk[:, -tokens.shape[1] :]
        for rows, part, states in micro_batches(tokens, args.rows_per_pass, trunk):
            scores[rows] = scorer(part, 1, responses.shape[1], states)[:, 0]
        sum_over_processes(scores)
    elif isinstance(scorer, FunctionScorer):
        parts = on_main(scorer.parts, codec.query_texts(episodes), codec.response_texts(responses), episodes.sources)
        episodes.notes |= {f"{scorer.role}/{name}": float(np.mean(part)) for name, part in parts.items() if name}
        scores += scores.new_tensor(list(parts.values())).sum(0)
    else:
        scores += scores.new_tensor(scorer(codec.query_texts(episodes), codec.response_texts(responses)))
    PROCESS.phase_ends["scoring"] = clock()
    return scores


def label_rewards(args: Args, model: nn.Module, labels: Sequence[Label]) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's rows and their (B, N) rewards, by micro-batch."""
    responses = pad([response for label in labels for response in label.responses])
    tokens = torch.cat([pad([label.query for label in labels], left=True), responses.view(len(labels), -1)], 1)
    for rows, part, _ in accumulate(model, micro_batches(tokens, args.rows_per_pass)):
        yield rows, model(part, len(labels[0].responses), responses.shape[1])


def agreement(kind: str, rewards: Tensor, targets: Tensor) -> Tensor:
    """Per label, 1 if the preferred response has the highest reward. A tie scores chance."""
    tops = (rewards >= rewards.amax(1, keepdim=True) - 1e-5).float()
    best = targets.long() if kind == "best" else (targets > 0).long()
    correct = tops.gather(1, best[:, None])[:, 0] / tops.sum(1)
    return correct if kind == "best" else correct.masked_fill(targets == 0, 0.5)


def accuracy_interval(correct: np.ndarray, labels: list[Label]) -> float:
    """The half-width of a 95% interval. Labels of one query are not independent, so each query is one observation."""
    _, query = np.unique([hash(tuple(label.query)) for label in labels], return_inverse=True)
    if not query.max():
        return 1.0
    error = np.linalg.norm(np.bincount(query, correct - correct.mean())) / len(labels)
    # That estimate is 0 if all answers are alike, so Wilson's interval for that case is the least that is reported.
    return round(max(1.96 * float(error), 1.96**2 / (int(query.max()) + 1 + 1.96**2)), 6)


def correlations(kind: str, outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Pearson's and Spearman's, of (B, N) outputs with ratings or differences. What never varies gets 0."""

    def ranks(values: Tensor) -> Tensor:
        _, place, ties = values.unique(return_inverse=True, return_counts=True)
        return (ties.cumsum(0) - ties / 2)[place]

    def pearson(one: Tensor, other: Tensor) -> float:
        return F.cosine_similarity(one - one.mean(), other - other.mean(), 0).item()

    predictions = outputs[:, 0] if kind == "score" else outputs[:, 1] - outputs[:, 0]
    return {
        "correlation": pearson(predictions, targets),
        "rank_correlation": pearson(ranks(predictions), ranks(targets)),
    }


@torch.no_grad()
def evaluate_reward_model(args: Args, model: RewardModel, labels: list[Label]) -> dict[str, float]:
    if not labels:
        return {}
    kind = labels[0].kind
    targets = model.gain.new_tensor([label.target for label in labels])
    lengths = targets.new_tensor([[len(response) for response in label.responses] for label in labels])  # (B, N)
    rewards = torch.zeros_like(lengths)
    for start in range(0, len(labels), 1024):
        for rows, part in label_rewards(args, model, labels[start : start + 1024]):
            rewards[start + rows] = part
    sum_over_processes(rewards)
    results = {"loss": label_loss(kind, rewards, targets).mean().item()}
    if kind != "best":
        results |= correlations(kind, rewards, targets)
        results |= {f"length_{name}": value for name, value in correlations(kind, lengths, targets).items()}
    if kind != "score":
        correct = agreement(kind, rewards, targets).cpu().numpy()
        results |= {"accuracy": float(correct.mean()), "accuracy_interval": accuracy_interval(correct, labels)}
        results |= {"chance": 1 / lengths.shape[1], "longer_wins": agreement(kind, lengths, targets).mean().item()}
    return results


# --- Optimizer steps --------------------------------------------------------------------------------------------------


def accelerator() -> Accelerator:
    """The run's one Accelerator."""
    if accelerate.state.is_initialized() and accelerate.state.AcceleratorState().mixed_precision != mixed_precision():
        accelerate.state.AcceleratorState._reset_state()  # it is global, and another run in this process has set it
    if PROCESS.accelerator is None or not accelerate.state.is_initialized():
        # Looking for unused weights allows for experts and unused heads. It also keeps DDP from rebuilding its buckets
        # after the first step, which would change the order of the sums, and so the rounding, of a resumed run.
        ddp = accelerate.DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        device = PartialState().device
        made = Accelerator(cpu=device.type == "cpu", mixed_precision=mixed_precision(), kwargs_handlers=[ddp])
        if mixed_precision() == "fp16":
            made.scaler = made.scaler or torch.amp.GradScaler(device.type)  # accelerate makes none for a CPU
            made.scaler.scale(torch.zeros((), device=device))  # starts it, also on a process that gets no rows
        PROCESS.accelerator = made
    return PROCESS.accelerator


def sum_gradients(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """In place of DDP's mean: each loss is already divided by the size of the whole minibatch."""
    PROCESS.summed.update(bucket.parameters())
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda future: future.value()[0])


def prepare(model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[nn.Module, Any]:
    """accelerator.prepare, with gradients that are summed over the processes."""
    for weight in model.parameters():
        if weight.requires_grad:  # if it was unfrozen after `clone`, it still lies in the base model's memory
            weight.data = weight.data.clone()
    model, optimizer = accelerator().prepare(model, optimizer)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model.register_comm_hook(None, sum_gradients)
    return model, optimizer


def accumulate(model: nn.Module, batches: Iterable[Item]) -> Iterator[Item]:
    """Each micro-batch in turn, all but the last under no_sync, so that DDP exchanges gradients once."""
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        yield from batches
        return
    batches = iter(batches)
    batch = next(batches, None)
    # DDP would wait for a process that has no rows. In that case it stays out, and adam_step does the summing.
    someone_is_idle = on_any_process(batch is None)
    while batch is not None:
        following = next(batches, None)
        with accelerator().no_sync(model) if following is not None or someone_is_idle else nullcontext():
            yield batch
        batch = following


def adam_step(optimizer: torch.optim.Optimizer, lr: float, max_grad_norm: float | None = None) -> float:
    """One step of any optimizer, on the gradient summed over micro-batches and processes. Returns its norm."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    for weight in weights:
        if weight.grad is None:  # unused on this process, though perhaps not on another
            weight.grad = torch.zeros_like(weight)
    sum_over_processes(*(weight.grad for weight in weights if weight not in PROCESS.summed))
    PROCESS.summed.clear()
    if scaler := getattr(optimizer, "scaler", None):
        scaler.unscale_(optimizer.optimizer)  # type: ignore[attr-defined]
    elif mixed_precision() == "fp16":
        raise UserError("fp16 scales the loss, so the optimizer must have been through prepare()")
    norm = nn.utils.get_total_norm([weight.grad for weight in weights])
    is_finite = bool(norm.isfinite())
    if not is_finite and not (scaler and scaler.get_scale() > 1):  # a scaler skips the step and lowers its scale
        raise UserError("the loss or its gradient is not finite. Try a lower learning rate")
    if max_grad_norm is not None:
        nn.utils.clip_grads_with_norm_(weights, max_grad_norm, norm)
    default = optimizer.defaults.get("lr")
    for group in optimizer.param_groups:
        group["lr"] = lr * group.setdefault("lr_ratio", group["lr"] / default if default else 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item() if is_finite else 0.0


class Totals:
    """Named numbers, added up over micro-batches and then over processes."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, terms: dict[str, Tensor]) -> None:
        self.sums |= {name: self.sums.get(name, 0) + term.detach() for name, term in terms.items()}

    def over_processes(self) -> dict[str, float]:
        shares = accelerate.utils.gather_object([{name: total.item() for name, total in self.sums.items()}])
        names = dict.fromkeys(name for share in shares for name in share)
        return {name: sum(share.get(name, 0.0) for share in shares) for name in names}


def moments(name: str, values: Tensor) -> dict[str, float]:
    return {f"{name}/mean": values.mean().item(), f"{name}/var": values.var(correction=0).item()}


# --- The run's files --------------------------------------------------------------------------------------------------

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "reward_metrics.jsonl", "samples.jsonl", "eval_metrics.jsonl")
RESULTS = ("args.json", "labels.jsonl", "summary.json", "curves.png", "checkpoints", "reward_model", "policy", *LOGS)
NO_ROOM = "If the disk is full, make room and pass --resume."


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def notes_on(annotation: Any) -> list[Any]:
    """All that Annotated adds to a field's type, however deeply."""
    inner = [note for argument in get_args(annotation) for note in notes_on(argument)]
    return [*getattr(annotation, "__metadata__", ()), *inner]


def fields_noted(settings: Any, note: Any) -> list[str]:
    return [entry.name for entry in fields(settings) if note in notes_on(entry.type)]


FREE_ON_RESUME = " ".join(fields_noted(Args, FREE))


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write a file or folder under another name, and rename it once it is whole."""
    with (
        blame(f"cannot write {path}", remedy=NO_ROOM),
        tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as folder,
    ):
        yield Path(folder, path.name)
        for written in filter(Path.is_file, Path(folder).rglob("*")):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        if path.is_dir():
            path.rename(Path(folder, "old"))
        Path(folder, path.name).replace(path)


def write_json(path: Path, content: Row) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, default=str) + "\n")


def located(spec: Any) -> Any:
    """A setting with its path made absolute, if it is one."""
    if not isinstance(spec, str):
        return spec
    file, colon, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    return f"{Path(file).expanduser().resolve()}{colon}{name}" if os.path.exists(os.path.expanduser(file)) else spec


def changed_settings(args: Args, saved: Row, extra: Row) -> list[str]:
    """A setting that the saved run lacks counts as its default. Data goes by its digest, which `extra` holds."""
    defaults = {entry.name: entry.default for entry in fields(args)} | {"mixed_precision": "no"}
    before = json.loads(json.dumps(defaults, default=str)) | saved
    now = json.loads(json.dumps(asdict(args) | {"mixed_precision": mixed_precision()} | extra, default=str))
    same = {*FREE_ON_RESUME.split(), *fields_noted(args, FREE)}
    same |= {name for name in ("labels", "queries") if before[name] and now[name]}
    for name in fields_noted(args, notes_on(Source)[0]):
        if located(now[name]) == saved.get("paths", {}).get(name, located(before[name])):
            same.add(name)
    changed = [name for name in now if name not in same and before.get(name) != now[name]]
    titles = {"labels_digest": "the data of --labels", "queries_digest": "the data of --queries"}
    titles["algorithm"] = "the algorithm"
    return [f"{titles.get(name, flag_of(name))} was {before.get(name)!r}, now {now[name]!r}" for name in changed]


def check_folder(args: Args, folder: Path, extra: Row) -> Row | None:
    """Refuse a folder that this run may not use. Returns the args.json of the run to continue, if there is one."""
    with blame(f"cannot write to --output-dir {folder}", OSError):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    if not any((folder / name).exists() for name in (*RESULTS, "best_policy", "adapter")):
        return None
    if not args.resume:
        raise UserError(f"{folder} already holds a run. Pass --resume to continue it, or choose another --output-dir.")
    with blame(f"cannot resume from {folder / 'args.json'}", (OSError, ValueError)):
        saved = json.loads((folder / "args.json").read_text())
    if saved.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder} has format {saved.get('format_version')}; this script reads {FORMAT_VERSION}.")
    if ("total_episodes" in saved) != hasattr(args, "total_episodes"):
        stage = "policy" if "total_episodes" in saved else "reward"
        raise UserError(f"{folder} holds a {stage} run. Resume it with a train_{stage} script.")
    if changes := changed_settings(args, saved, extra):
        raise UserError(f"cannot resume {folder}: {'; '.join(changes)}. Undo that, or choose another --output-dir.")
    return saved


def read_code(args: Args, algorithm: Callable[..., Row] | None) -> dict[str, tuple[Path, bytes]]:
    """The files that make up the experiment, by their role in it."""
    files = {"script": __file__, "algorithm": inspect.getsourcefile(algorithm) if algorithm else None}
    files |= {role: spec.rpartition(":")[0] for role, spec in function_flags(args).items()}
    paths = {role: Path(file).expanduser().resolve() for role, file in files.items() if file}
    return {role: (path, path.read_bytes()) for role, path in paths.items() if path.is_file()}


def is_whole(checkpoint: Path) -> bool:
    """A checkpoint is a zip file, which has a CRC-32 for each tensor. torch.load does not look at them."""
    with checkpoint.open("rb") as file:  # that it cannot be opened is no sign of damage
        try:
            return zipfile.ZipFile(file).testzip() is None
        except MemoryError:
            raise
        except Exception:
            return False


def read_checkpoint(path: Path, mmap: bool = False) -> Row:
    """Tensors, plain Python values and NumPy's numbers. Nothing in the file is run."""
    numbers = [type(np.dtype(kind)) for kind in ("float64", "float32", "int64", "int32", "bool")]
    allowed: list[Any] = [np.float64(0).__reduce__()[0], np.dtype, *numbers]
    with torch.serialization.safe_globals(allowed):
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=mmap)
        except Exception as error:
            if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise UserError(f"it holds {', '.join(foreign)}; use tensors, numbers, lists and dicts") from error
            raise


class Run:
    """A run's folder, and the state that its checkpoints hold. Only the main process touches the disk."""

    def __init__(self, args: Args, digests: Row, code: dict[str, tuple[Path, bytes]] | None = None) -> None:
        self.args = args
        self.folder = Path(str(args.output_dir))
        self.code = code or read_code(args, None)
        self.wandb: Any = None
        self.wandb_failed = False
        self.place = ""  # for error messages
        self.unsaved: Row | None = None  # the state after the last finished step, if no checkpoint has it
        self.lock = filelock.FileLock(self.folder / ".lock")
        self.state: Row = {}  # the machinery's
        try:
            on_main(lambda: self.state.update(self.open(digests)))
        except BaseException:
            self.close()
            raise
        self.state = share_tensors(self.state)
        # For a copy of this script: values of its own, under any name, that checkpoints hold.
        self.kept: Row = accelerate.utils.send_to_device(self.state.pop("kept", {}), PartialState().device)
        if "scaler" in self.state:
            accelerator().scaler.load_state_dict(self.state["scaler"])

    @property
    def round(self) -> int:
        """How often the reward model has been started afresh: always 0 with offline labels."""
        return len(self.state["rounds"]) - 1

    def open(self, digests: Row) -> Row:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"a live run is using {self.folder}. Stop it, or choose another --output-dir.") from None
        saved = check_folder(self.args, self.folder, digests)
        config = saved or asdict(self.args) | digests | {
            "format_version": FORMAT_VERSION,
            "run_id": secrets.token_hex(8),
            "task_id": self.args.task,  # openrlbenchmark's name for it
            "mixed_precision": mixed_precision(),
            "num_processes": PartialState().num_processes,
            "git_commit": os.environ.get("GIT_COMMIT"),
            "versions": {name: version(name) for name in ("torch", "transformers", "accelerate")},
            "paths": {name: located(getattr(self.args, name)) for name in fields_noted(self.args, notes_on(Source)[0])},
        }  # fmt: skip
        state = self.load_checkpoint()
        finished = (self.folder / "summary.json").exists()
        self.keep_code(config, state if saved else None, finished)
        if self.args.track:
            self.start_wandb(config)
        write_json(self.folder / "args.json", config)
        (self.folder / "checkpoints").mkdir(exist_ok=True)
        for partial in [*self.folder.glob(".partial*"), *self.folder.glob("checkpoints/.partial*")]:
            shutil.rmtree(partial)
        for name in () if finished else LOGS:  # rows after the checkpoint will be computed again
            self.cut_log(name, state["log_sizes"].get(name, 0))
        self.cut_log("labels.jsonl", None)
        return state

    def cut_log(self, name: str, size: int | None) -> None:
        """To `size` bytes, and to whole lines."""
        path = self.folder / name
        content = path.read_bytes() if path.exists() else b""
        if len(content) < (size or 0):
            say(f"Warning: {path} lacks rows from before the checkpoint. They stay missing; training is not affected.")
        if content:
            os.truncate(path, content[:size].rfind(b"\n") + 1)

    def keep_code(self, config: Row, resumed: Row | None, finished: bool) -> None:
        """Copy the code into the folder, and note in `config` what it is and whether it has changed."""
        before = config.get("code", {})
        now = {
            role: {"path": str(path), "sha256": hashlib.sha256(text).hexdigest()}
            for role, (path, text) in self.code.items()
        }
        edited = [role for role in now if before.get(role, {}).get("sha256") != now[role]["sha256"]]
        if resumed is not None and edited:
            names = ", ".join(dict.fromkeys(self.code[role][0].name for role in edited))
            say(f"Warning: {names} is not the code that this run had. Any steps that are left use the new code.")
            if finished:
                return
            place = {"reward_steps": resumed["reward_steps"], "updates": resumed.get("ppo", {}).get("step", 0)}
            config.setdefault("code_changes", []).append(place | {"changed": edited, "before": before})
        config["code"] = now
        for role, (_, text) in self.code.items():
            path = self.folder / ("script.py" if role == "script" else f"code/{role}.py")
            if path.exists() and (old := path.read_bytes()) != text:
                (self.folder / "code").mkdir(exist_ok=True)
                path.replace(self.folder / f"code/{role}-{hashlib.sha256(old).hexdigest()[:8]}.py")
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                with atomic(path) as partial:
                    partial.write_bytes(text)

    def start_wandb(self, config: Row) -> None:
        with blame("cannot start wandb", remedy="Run `wandb login`, set WANDB_MODE=offline, or drop --track."):
            import wandb

            names: Row = dict(project=self.args.wandb_project, name=self.folder.name, id=config["run_id"])
            quiet = wandb.Settings(silent=True, console="off", root_dir=str(self.folder.resolve()))
            self.wandb = wandb.init(**names, config=config, resume="allow", settings=quiet)
            self.wandb.define_metric("*", step_metric="global_step")
            for path in [*self.folder.glob("script.py"), *self.folder.glob("code/*.py")]:
                self.wandb.save(glob.escape(str(path.resolve())), base_path=self.folder.resolve(), policy="now")
            say(f"Tracking in wandb: {self.wandb.url or 'offline'}")

    def load_checkpoint(self) -> Row:
        for path in sorted(self.folder.glob("checkpoints/*.pt"), reverse=True):
            with blame(f"cannot load {path}", remedy="It is left as it is. To go on without it, move it away."):
                if is_whole(path):
                    state = read_checkpoint(path)
                    say(f"Resuming from {path}.")
                    return state
            aside = path.rename(path.with_suffix(f".damaged-{secrets.token_hex(2)}"))
            say(f"Warning: {path} is damaged, and is kept as {aside.name}. Going back to before it.")
        return {"format_version": FORMAT_VERSION, "saves": 0, "log_sizes": {}, "rounds": [{}], "reward_steps": 0}

    def snapshot(self) -> Row:
        """The state as it stands. It refers to the weights, so it is good until the next optimizer step."""
        sizes = {path.name: path.stat().st_size for path in self.folder.glob("*.jsonl")}
        scaler = {"scaler": accelerator().scaler.state_dict()} if mixed_precision() == "fp16" else {}
        changing = copy.deepcopy({"rounds": self.state["rounds"], "kept": self.kept})
        return self.state | scaler | changing | {"log_sizes": sizes}

    def save_checkpoint(self, snapshot: Row | None = None) -> None:
        number = self.state["saves"] + 1
        kept = [self.folder / f"checkpoints/{number - back:06}.pt" for back in (0, 1)]
        with atomic(kept[0]) as partial:
            torch.save((snapshot or self.snapshot()) | {"saves": number}, partial)
            with blame("it could not be loaded again"):
                read_checkpoint(partial, mmap=True)
        self.state["saves"] = number
        self.unsaved = None
        for old in set(self.folder.glob("checkpoints/*.pt")) - set(kept):
            old.unlink()

    def save_last_step(self) -> None:
        """After a fault or a signal. It needs no other process, because they may be gone."""
        if self.unsaved is None or PROCESS.mid_step or not PartialState().is_main_process:
            return
        PROCESS.mid_step = True  # so that no signal cuts this short
        stages = [self.unsaved[stage] for stage in ("reward", "ppo") if stage in self.unsaved]
        if all(weight.isfinite().all() for stage in stages for weight in stage["weights"].values()):
            with suppress(UserError):  # the first fault is the one to report
                self.save_checkpoint(self.unsaved)
                say("The last finished step is saved; --resume goes on from there.")

    def remember(self, stage: str, step: int, model: nn.Module, optimizer: Any, save: bool, **extra: Any) -> None:
        """Note where a stage stands, by reference and without copying. `save` writes all stages to a checkpoint."""
        weights = {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}
        self.state[stage] = {"step": step, "weights": weights, "adam": optimizer and optimizer.state_dict(), **extra}
        self.state[stage]["optimizer"] = type(getattr(optimizer, "optimizer", optimizer)).__name__
        self.unsaved = self.snapshot()
        PROCESS.mid_step = False
        if on_any_process(PROCESS.signalled_at is not None):
            raise KeyboardInterrupt
        if save or step % self.args.save_interval == 0:
            on_main(self.save_checkpoint)
            self.unsaved = None

    def restore(self, stage: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> Row:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
        optimizer.register_step_pre_hook(lambda *_: setattr(PROCESS, "mid_step", True))
        saved = self.state.get(stage, {"step": 0})
        with blame(
            "the checkpoint does not fit this script", remedy="Undo the change, or choose another --output-dir."
        ):
            for name, weight in saved.get("weights", {}).items():
                saved["weights"][name] = model.get_parameter(name).data.copy_(weight)
            if saved.get("adam"):
                if saved.get("optimizer", "TensorFlowAdam") != type(optimizer).__name__:
                    raise UserError("it was trained with another optimizer")
                if "optimizer" not in saved:  # version 0.1 kept the last step's epsilon and rate, not the given ones
                    saved["adam"]["param_groups"] = optimizer.state_dict()["param_groups"]
                optimizer.load_state_dict(saved["adam"])
                saved["adam"] = optimizer.state_dict()  # frees the loaded copy
        return saved

    def append(self, name: str, rows: list[Row]) -> None:
        """On the main process."""
        with blame(f"cannot write {self.folder / name}", OSError, NO_ROOM), (self.folder / name).open("a") as file:
            file.writelines(json.dumps(row, default=float) + "\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())

    def log(self, name: str, rows: list[Row]) -> None:
        on_main(self.append, name, rows)
        if self.wandb is not None and not self.wandb_failed:
            import wandb

            try:
                if name == "samples.jsonl":
                    table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
                    rows = [{"global_step": rows[0]["global_step"], "samples": table}]
                self.wandb.log(rows[0])
            except Exception as error:
                say(f"Warning: wandb failed with {error!r}. Training goes on, and {self.folder} gets every metric.")
                self.wandb_failed = True

    def close(self) -> None:
        self.lock.release()
        if self.wandb is not None:
            with suppress(Exception):
                self.wandb.finish(exit_code=int(not (self.folder / "summary.json").exists()))


# --- Saving models and curves -----------------------------------------------------------------------------------------


def empty_classifier(config: Any) -> Any:
    with blame(f"a {config.model_type} model cannot be saved as a reward model", remedy="Give --reward."):
        with torch.device("meta"):
            classifier = classifier_class(config)(config)
        if not isinstance(getattr(classifier, "score", None), nn.Linear):
            raise UserError("its classifier in transformers has no linear `score` head")
    return classifier


def save_reward_model(args: Args, codec: Codec, model: RewardModel, path: Path) -> None:
    """As a plain transformers classifier, whose head has neither gain nor bias."""
    body = merged(model.body.model)
    config = copy.deepcopy(body.config)
    tokenizer = copy.deepcopy(codec.tokenizer)
    # A classifier reads the last token that is not padding, so padding needs a token of its own.
    tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
    tokenizer.padding_side = "right"
    config.pad_token_id = tokenizer.pad_token_id
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    config.num_labels = 1
    config.problem_type = "regression"
    config.format_version = FORMAT_VERSION
    formats = ("task", "response_length", "truncate_text", "chat", "stop_at_eos")
    config.trained_for = {name: getattr(args, name) for name in formats}

    weights = {name: weight.cpu() for name, weight in body.state_dict().items()}
    embedding = next(f"{name}.weight" for name, part in body.named_modules() if part is body.get_input_embeddings())
    weights[embedding] = F.pad(weights[embedding], (0, 0, 0, config.vocab_size - len(weights[embedding])))
    head = (model.gain * model.head.weight).detach().cpu()
    config.score_offset = (model.gain * model.head.bias + model.bias).item()
    norm = next((name for name, part in model.body.model.named_children() if part is model.body.norm), None)
    if f"{norm}.bias" in weights:  # it can take the offset; an RMSNorm cannot
        weights[f"{norm}.bias"] = weights[f"{norm}.bias"] + config.score_offset * head[0] / head.square().sum()
        config.score_offset = 0.0

    classifier = empty_classifier(config)
    classifier.base_model.load_state_dict(weights, assign=True)
    classifier.score.weight = nn.Parameter(head)
    with atomic(path) as partial:
        classifier.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def save_policy(args: Args, codec: Codec, policy: LanguageModel, path: Path) -> None:
    model = merged(policy.model)
    ends = codec.end_tokens or None
    given = (model.generation_config.pad_token_id, codec.tokenizer.pad_token_id, *codec.end_tokens)
    model.generation_config = transformers.GenerationConfig(  # so that generate() samples as training did
        do_sample=True,
        temperature=args.temperature,
        top_k=0,
        max_new_tokens=args.response_length,
        bos_token_id=model.generation_config.bos_token_id,
        eos_token_id=ends[0] if ends and len(ends) == 1 else ends,
        pad_token_id=next((token for token in given if token is not None and token >= 0), None),
    )
    with atomic(path) as partial:
        model.save_pretrained(partial)
        codec.tokenizer.save_pretrained(partial)


def save_adapter(args: Args, policy: LanguageModel, path: Path) -> None:
    import peft

    model = unwrapped(policy.model)
    ((name, config),) = model.peft_config.items()
    weights = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    with atomic(path) as partial:
        replace(config, base_model_name_or_path=located(args.base_model)).save_pretrained(partial)
        named = {f"base_model.model.{key}": weight.cpu().contiguous() for key, weight in weights.items()}
        save_file(named, partial / "adapter_model.safetensors", {"format": "pt"})


def plot_curves(folder: Path) -> None:
    from matplotlib.figure import Figure

    updates = read_jsonl(folder / "metrics.jsonl")
    held_out = read_jsonl(folder / "eval_metrics.jsonl")
    names = ("score", "judge", "kl", "entropy", "distinct_bigrams", "penalty_rate", "response_length")
    panels = [(read_jsonl(folder / "reward_metrics.jsonl"), "train_reward/minibatch/loss", "global_step")]
    panels += [(updates, f"objective/{name}", "elapsed/episodes") for name in names]
    panels += [(updates, "ppo/policy/clipfrac", "elapsed/episodes")]
    panels = [(rows, name, x) for rows, name, x in panels if rows and name in rows[0]]
    columns = max(1, min(len(panels), 4))
    lines = max(1, math.ceil(len(panels) / 4))
    figure = Figure((3.6 * columns, 2.8 * lines), layout="constrained")
    for place, (rows, name, x) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, place, title=name, xlabel=x.removeprefix("elapsed/"))
        axes.plot([row[x] for row in rows], [row[name] for row in rows], marker="." if len(rows) < 20 else "")
        if held_out and (twin := name.replace("objective/", "eval/")) in held_out[0]:
            axes.plot([row[x] for row in held_out], [row[twin] for row in held_out], "o--", label="held out")
            axes.legend()
    with atomic(folder / "curves.png") as partial:
        figure.savefig(partial)


# --- Inputs -----------------------------------------------------------------------------------------------------------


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


@contextmanager
def reading(flag: str, source: str) -> Iterator[None]:
    """Name the flag in an error, and where the converter can help, its command."""
    try:
        with blame(f"{flag} {source}"):
            yield
    except UserError as error:
        if NEEDS_CONVERTER not in str(error):
            raise
        words = shlex.join([source, "converted.jsonl"])
        remedy = f"Run `rlhf-convert {words}`, or in a checkout `python benchmark/convert_labels.py {words}`"
        raise UserError(f"{error}\n{remedy}, and pass {flag} converted.jsonl.") from error


def labels_of_task(args: Args, source: str) -> str:
    """OpenAI's labels, and their mirror on the Hub, have a folder for each task."""
    if source == LABELS_MIRROR and not Path(source).exists() and not args.legacy_data:
        return f"https://huggingface.co/datasets/{source}/resolve/main/{args.task}/offline_5k.json"
    return str(Path(source, args.task)) if os.path.isdir(Path(source, args.task)) and not args.legacy_data else source


def read_data(args: Args, codec: Codec) -> tuple[Labels | None, list[Tokens], Row]:
    labels = None
    queries: list[Tokens] = []
    hashes = {"labels": hashlib.sha256(), "queries": hashlib.sha256()}
    if args.labels:
        with reading("--labels", args.labels):
            labels = read_labels(args, codec, read_rows(labels_of_task(args, args.labels), encoding=args.encoding))
        for label in labels.trained + labels.held_out:
            hashes["labels"].update(repr(label).encode())
        queries = list({tuple(x.query): x.query for x in labels.trained + labels.held_out if x.query}.values())
        for label in labels.trained[: 3 * args.dry_run]:
            texts = list(map(codec.decode_continuation, label.responses))
            say(f"  {codec.decode(label.query)!r} -> {texts}, {label.kind} {label.target:g}")
    if args.queries:
        with reading("--queries", args.queries):
            queries = read_queries(args, codec, args.queries)
        for query in queries:
            hashes["queries"].update(f"{query!r}{getattr(query, 'columns', None) or ''}".encode())
        for query in queries[: 3 * args.dry_run]:
            say(f"  {codec.decode([*codec.prefix, *query, *codec.suffix])!r}")
    return labels, queries, {f"{name}_digest": digest.hexdigest()[:16] for name, digest in hashes.items()}


def load_reference(args: Args, codec: Codec, name: str, length: int) -> LanguageModel:
    with blame(f"cannot load --reference-model {name}"):
        if load_tokenizer(name).get_vocab() != codec.tokenizer.get_vocab():
            raise UserError("its vocabulary is not that of --base-model")
        model = load_pretrained(AutoModelForCausalLM, name).requires_grad_(False)
        if max_positions(model.config) < length:
            raise UserError("it has fewer positions than --query-length + --response-length")
        return LanguageModel(model, None, args.temperature, length)


def load_inputs(args: Args) -> Inputs:
    """Everything that the user named, but for --reward, with the quickest checks first."""
    codec = load_codec(args)
    if (required := [name for name, needed in wanted_columns(args).items() if needed]) and not args.queries:
        raise UserError(f"a function takes {', '.join(required)}, which must be columns of --queries. Give that.")
    labeler = load_function(args.labeler) if args.labeler else None
    labels, queries, digests = on_main(read_data, args, codec)
    if args.dry_run:
        say(f"Digests of the data: {digests}")

    length = len(codec.prefix) + args.query_length + len(codec.suffix) + args.response_length
    with blame(f"cannot load --base-model {args.base_model}"):
        model = load_pretrained(AutoModelForCausalLM, args.base_model)
        if args.lora_rank:
            model = add_lora(args, model)
        base = LanguageModel(model, args.trainable_layers, args.temperature, length)
    if base.body.fast:
        say("Fast path: its outputs equal the model's own, under padding and through the cache.")
    else:
        ignored = " --compile applies only to the fast path." if getattr(args, "compile", False) else ""
        say(f"Plain path, the model's own forward pass, as {base.body.why_plain}.{ignored}")
    if not getattr(args, "reward", None):
        empty_classifier(copy.deepcopy(base.model.config))  # so that a refusal comes before the training

    inputs = Inputs(codec, base, queries, [], labels, None, labeler, digests)
    if args.judge:
        inputs.judge = load_scorer(args, codec, base, "--judge", args.judge)
    if name := getattr(args, "reference_model", None):
        inputs.reference = load_reference(args, codec, name, length)
    return inputs


def split_queries(args: Args, inputs: Inputs) -> None:
    queries = inputs.queries or write_queries(args, inputs.codec, inputs.base)
    held_out = held_out_queries(args, queries, inputs.labels)
    inputs.queries = [query for query in queries if tuple(query) not in held_out]
    inputs.held_out = [query for query in queries if tuple(query) in held_out] or inputs.queries
    say(f"{len(inputs.queries)} queries to train on, {len(held_out)} held out.")
    if not held_out:
        say("Warning: no query is held out, so evaluation uses the training queries.")


# --- Collecting labels ------------------------------------------------------------------------------------------------


def run_info(run: Run, wanted: range, sources: Sequence[Tokens]) -> Row:
    """What a labeler may show to a person."""
    settings = asdict(run.args)
    return {
        "settings": settings,
        "saved": len(read_jsonl(run.folder / "labels.jsonl")),
        "round": run.round + (2 if wanted.start else 1),  # a round's labels come before its reward model
        "rounds": 1 + (settings["retrainings"] if settings.get("initial_labels") else 0),
        "round_size": len(wanted),
        "cut": [len(query) < getattr(query, "whole_length", 0) for query in sources],
    }


def ask_labeler(run: Run, labeler: Callable[..., Any], questions: list[Row]) -> None:
    """Each answer reaches the disk before the next is awaited."""
    candidates = [[question[f"sample{i}"] for i in range(4)] for question in questions]
    count = 0
    with blame(f"--labeler {run.args.labeler} failed", remedy="Its answers so far are kept; pass --resume."):
        for count, best in enumerate(labeler([question["query"] for question in questions], candidates), 1):
            if count > len(questions):
                raise UserError(f"it gave more than {len(questions)} answers")
            if best is not None and (not isinstance(best, Integral) or isinstance(best, bool) or best not in range(4)):
                raise UserError(f"it answered {best!r}, not 0, 1, 2, 3 or None")
            answer = {"best": None if best is None else int(best), "labeler": run.args.labeler}
            run.append("labels.jsonl", [questions[count - 1] | answer])
        if count < len(questions):
            raise UserError(f"it gave {count} answers to {len(questions)} questions")


def label_samples(args: Args, inputs: Inputs, run: Run, model: LanguageModel, wanted: range) -> None:
    """Label samples of `model`, best of four, until labels.jsonl holds the `wanted` rows."""
    codec = inputs.codec
    done = on_main(lambda: len(read_jsonl(run.folder / "labels.jsonl")))
    attempt = on_main(lambda: len(list(run.folder.glob("skipped-*.jsonl"))))
    purpose = f"label {attempt}" if attempt else "label"
    if inputs.labeler is None and done < wanted.stop:
        say(f"These are mock labels: the judge {args.judge} stands in for people.")
    unasked: list[Row] = []
    sources: list[Tokens] = []
    starts = [start for start in wanted[::32] if min(start + 32, wanted.stop) > done]
    for start in progress(starts, "Collecting labels"):
        chunk = range(start, min(start + 32, wanted.stop))
        queries, uniforms = draw(args.seed, purpose, chunk, inputs.queries + inputs.held_out, 4 * args.response_length)
        repeated = [query for query in queries for _ in range(4)]
        episodes = sample(args, codec, model, repeated, uniforms.view(len(repeated), -1, 2))
        responses, _ = truncate(episodes.responses, codec.truncate, args.truncate_after)
        questions: list[Row] = []
        for query, group in zip(queries, responses.view(len(chunk), 4, -1).tolist(), strict=True):
            samples = {f"sample{i}": codec.response_text(tokens) for i, tokens in enumerate(group)}
            tokens = [[token for token in row if token != PAD] for row in (query, *group)]
            questions.append({"query": codec.query_text(query), **samples, "sampled_tokens": tokens})
        answered = max(0, done - start)
        if inputs.labeler is not None:
            unasked += questions[answered:]
            sources += queries[answered:]
        elif inputs.judge is not None:
            scores = score(args, codec, inputs.judge, episodes, responses).view(-1, 4).tolist()
            for question, four in zip(questions, scores, strict=True):
                best = four.index(max(four)) if max(four) > min(four) else None
                question |= {"best": best, "labeler": f"mock: {args.judge}"}
            on_main(run.append, "labels.jsonl", questions[answered:])
    if unasked and inputs.labeler is not None:
        options = columns_for(inputs.labeler, sources)
        if RUN_INFO in further_parameters(inputs.labeler):
            options[RUN_INFO] = run_info(run, wanted, sources)
        on_main(ask_labeler, run, functools.partial(inputs.labeler, **options), unasked)


def collect_labels(args: Args, inputs: Inputs, run: Run, model: LanguageModel, wanted: range) -> Labels:
    """Have the `wanted` rows of labels.jsonl labelled, on samples of `model`. Returns all labels so far."""
    path = run.folder / "labels.jsonl"
    held_out = None if args.legacy_data else set(map(tuple, inputs.held_out))
    if wanted.start:
        on_main(run.save_checkpoint)  # a person may take days

    def set_aside() -> None:
        path.rename(run.folder / f"skipped-{len(list(run.folder.glob('skipped-*.jsonl'))) + 1}.jsonl")

    for _ in range(3):
        label_samples(args, inputs, run, model, wanted)
        try:
            rows = itertools.islice(read_rows(str(path)), wanted.stop)
            return on_main(read_labels, args, inputs.codec, rows, held_out)
        except NoUsableLabel:
            if inputs.labeler is None:
                raise
        on_main(set_aside)
        say("Every item was skipped, so there is nothing to learn from yet. Drawing fresh ones.")
    raise UserError("--labeler skipped every item three times over. Pass --resume for fresh ones.")


def start_round(args: Args, inputs: Inputs, run: Run, stale: Any, wanted: range, update: int) -> None:
    """Note how well the old reward model predicts the new labels, and forget its training."""
    rows = on_main(lambda: [row for _, row in read_rows(str(run.folder / "labels.jsonl"))])
    parsed = [parse_label(args, inputs.codec, rows[index], Counter()) for index in wanted]
    new = [label for label in parsed if isinstance(label, Label)]
    accuracy = evaluate_reward_model(args, stale, new).get("accuracy")
    if new:
        say(f"The old reward model agrees with {accuracy:.0%} of the {len(new)} new labels.")
    run.state["rounds"].append({"update": update, "stale_accuracy": accuracy})
    del run.state["reward"]


def round_metrics(run: Run, update: int) -> Row:
    last = run.state["rounds"][-1]
    if last.get("update") != update:
        return {}
    return {"labels/stale_accuracy": last["stale_accuracy"], "labels/count": last["labels"]["read"]}


# --- Bookkeeping: the reward model ------------------------------------------------------------------------------------


class RewardTraining:
    """Resumes one training of a reward model, logs and checkpoints its steps, then evaluates and saves it."""

    def __init__(
        self, args: Args, inputs: Inputs, run: Run, labels: Labels, model: RewardModel, optimizer: Any
    ) -> None:
        self.args = args
        self.inputs = inputs
        self.run = run
        self.labels = labels
        self.model = model
        self.optimizer = optimizer
        self.results = run.state["rounds"][-1]
        self.done = run.restore("reward", model, optimizer)["step"]
        self.started = self.done > 0
        self.finished = "labels" in self.results
        self.held_out: dict[str, float] = {}

    def base_samples(self, purpose: str) -> Episodes:
        args, inputs = self.args, self.inputs
        episodes = range(args.normalize_samples)
        draws = draw(args.seed, f"{purpose} {self.run.round}", episodes, inputs.queries, args.response_length)
        return sample(args, inputs.codec, inputs.base, *draws)

    def steps(self, schedule: list[Item]) -> Iterator[Item]:
        """Those of `schedule` that are still to do."""
        for step in progress(range(self.done, len(schedule)), "Reward model", self.done):
            self.run.place = f"reward step {step}"
            seed_torch(self.args.seed, "reward", self.run.state["reward_steps"])
            yield schedule[step]
        self.run.place = ""
        if not self.finished:
            if self.labels.trained[0].kind != "best":  # now, while the scores are still on the labels' scale
                self.held_out = evaluate_reward_model(self.args, self.model, self.labels.held_out)
            PROCESS.mid_step = True  # gain and bias are about to change

    def record(self, loss: float, lr: float) -> None:
        row = {"train_reward/minibatch/loss": loss, "train_reward/minibatch/error": loss, "train_reward/lr": lr}
        self.run.log("reward_metrics.jsonl", [{"global_step": self.run.state["reward_steps"], **row}])
        self.run.state["reward_steps"] += 1
        self.done += 1
        self.run.remember("reward", self.done, self.model, self.optimizer, save=False)

    def finish(self) -> None:
        accelerator().unwrap_model(self.model, keep_fp32_wrapper=False)
        accelerator().free_memory()  # or it would keep the optimizer's state and DDP's buckets
        if not self.finished:
            held_out = self.held_out or evaluate_reward_model(self.args, self.model, self.labels.held_out)
            self.results |= {"labels": self.labels.counts(), "held_out": held_out}
            self.run.remember("reward", self.done, self.model, None, save=True)
        on_main(save_reward_model, self.args, self.inputs.codec, self.model, self.run.folder / "reward_model")
        results = one_line(self.results["held_out"]) or "not evaluated"
        say(f"Reward model on {len(self.labels.held_out)} held-out labels: {results}.")


def reward_summary(run: Run) -> Row:
    last = run.state["rounds"][-1]
    labels = last.get("labels", dict.fromkeys(("read", "trained", "held_out", "skipped"), 0))
    mock = "labels" in last and not run.args.labels and not run.args.labeler
    return {"labels": labels, "mock_labels": mock, "reward_model": last.get("held_out", {})}


# --- Bookkeeping: the policy ------------------------------------------------------------------------------------------
#
# `args`, `models` and `rollout` are a policy script's Args, Models and Rollout.


def describe(codec: Codec, rollout: Any) -> dict[str, float]:
    """What the policy wrote and how it scored."""
    texts = codec.response_texts(rollout.truncated)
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
        results["ended"] = 1 - codec.unfinished(rollout.episodes.responses).float().mean().item()
    if rollout.judge_scores is not None:
        positive = [v > 0 and not is_blank(text) for v, text in zip(rollout.judge_scores.tolist(), texts, strict=True)]
        results |= {"judge": rollout.judge_scores.mean().item(), "judge_positive": sum(positive) / len(texts)}
    return results | rollout.episodes.notes


def update_metrics(
    args: Any, codec: Codec, rollout: Any, steps: list[dict[str, float]], update: int, kl_coef: float
) -> dict[str, float]:
    row = {"global_step": update, "objective/kl_coef": kl_coef}
    row |= {f"objective/{name}": value for name, value in describe(codec, rollout).items()}
    row["objective/score_total"] = rollout.rewards.sum(1).mean().item()
    row |= {f"ppo/{name}": sum(step[name] for step in steps) / len(steps) for name in (steps[0] if steps else ())}
    if "ppo/val/error" in row and "ppo/returns/var" in row:
        row["ppo/val/var_explained"] = 1 - row["ppo/val/error"] / (row["ppo/returns/var"] or 1e-8)
    row["elapsed/updates"] = update + 1
    row["elapsed/episodes"] = (update + 1) * args.batch_size
    row["elapsed/steps/serial"] = row["elapsed/updates"] * args.response_length
    row["elapsed/steps/total"] = row["elapsed/episodes"] * args.response_length
    return row


def speed_metrics(args: Any, elapsed: float, phases: dict[str, float]) -> dict[str, float]:
    row = {"elapsed/time": elapsed, "elapsed/fps": args.batch_size * args.response_length / sum(phases.values())}
    if PartialState().device.type == "cuda":
        row["elapsed/peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return row | {f"elapsed/time_{name}": seconds for name, seconds in phases.items()}


def sample_rows(codec: Codec, rollout: Any, count: int, **tags: Any) -> list[Row]:
    columns: dict[str, list[Any]] = {
        "query": codec.query_texts(rollout.episodes),
        "response": codec.response_texts(rollout.truncated[:count]),
        "score": rollout.scores.tolist(),
        "kl": rollout.kl.tolist(),
    }
    if rollout.judge_scores is not None:
        columns["judge"] = rollout.judge_scores.tolist()
    return [tags | dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=False)]


def show(title: str, samples: list[Row]) -> None:
    line = "\n  score {score:+5.2f}  KL {kl:z5.1f}  {end!r} -> {response!r}"  # !r keeps control characters harmless
    say(title + "".join(line.format(end=row["query"][-60:], **row) for row in samples))


def held_out_rollout(args: Any, inputs: Inputs, models: Any) -> Any:
    """Every evaluation has the same queries and the same random draws."""
    _, uniforms = draw(args.seed, "evaluation", range(args.eval_episodes), inputs.held_out, args.response_length)
    queries = list(itertools.islice(itertools.cycle(inputs.held_out), args.eval_episodes))
    return models.respond(args, inputs.codec, queries, uniforms)


def record_evaluation(args: Any, inputs: Inputs, run: Run, models: Any, results: Row, updates: int) -> None:
    """Log held-out results, and keep the policy if they are the best so far."""
    value = results.get("judge", results["score"])
    best = run.state.get("best")
    if best is None or value > best["value"]:
        on_main(save_policy, args, inputs.codec, models.policy, run.folder / "best_policy")
        best = {"global_step": updates, "by": "judge" if "judge" in results else "score", "value": value}
    row = {"global_step": updates, "elapsed/episodes": updates * args.batch_size}
    run.log("eval_metrics.jsonl", [row | {f"eval/{name}": number for name, number in results.items()}])
    run.state |= {"best": best, "evaluated": updates}


class Training:
    """Resumes a policy's loop, and times, logs, evaluates and checkpoints its updates."""

    def __init__(self, args: Any, inputs: Inputs, run: Run, models: Any, optimizer: Any, before_update: Any) -> None:
        self.args = args
        self.inputs = inputs
        self.run = run
        self.models = models
        self.optimizer = optimizer
        self.before_update = before_update
        self.trained = models.learner.module if hasattr(models.learner, "module") else models.learner
        saved = run.restore("ppo", self.trained, optimizer)
        self.done: int = saved["step"]
        self.kl_coef: float = saved.get("kl_coef", args.kl_coef)
        self.elapsed: float = saved.get("elapsed", 0.0)
        self.finished: bool = saved.get("last", False)

    def updates(self) -> Iterator[int]:
        """Those that are still to do. Each must end with `record`."""
        args, inputs, run = self.args, self.inputs, self.run
        for update in progress(range(self.done, self.done if self.finished else args.updates), "Updates", self.done):
            if args.eval_interval and update % args.eval_interval == 0 and run.state.get("evaluated") != update:
                run.place = f"evaluation before update {update}"
                results = describe(inputs.codec, held_out_rollout(args, inputs, self.models))
                record_evaluation(args, inputs, run, self.models, results, update)
                say(f"Held out, after {update} updates: {one_line(results)}")
            run.place = ""
            self.online_metrics = self.before_update(args, inputs, run, self.models, update)
            run.place = f"update {update}"
            seed_torch(args.seed, "update", update)
            self.started = clock()
            PROCESS.phase_ends = dict.fromkeys(("sampling", "scoring"), self.started)
            yield update
            if self.finished:
                break
        run.place = ""

    def record(self, rollout: Any, steps: list[dict[str, float]], kl_coef: float | None = None) -> None:
        """`steps` are averaged and logged under ppo/. `kl_coef` is that of the next update, if it changes."""
        args, codec, update = self.args, self.inputs.codec, self.done
        sampled, scored = PROCESS.phase_ends["sampling"], max(PROCESS.phase_ends.values())
        phases = {"sampling": sampled - self.started, "scoring": scored - sampled, "training": clock() - scored}
        row = update_metrics(args, codec, rollout, steps, update, self.kl_coef) | self.online_metrics
        self.elapsed += clock() - self.started
        self.run.log("metrics.jsonl", [row | speed_metrics(args, self.elapsed, phases)])
        if update % args.sample_interval == 0:
            samples = sample_rows(codec, rollout, 8, stage="train", global_step=update)
            self.run.log("samples.jsonl", samples)
            show(f"Update {update}: {one_line(describe(codec, rollout))}", samples[:3])

        on_target = args.target_score is not None and row["objective/score"] >= args.target_score
        if on_target:
            say(f"Update {update} reached --target-score {args.target_score}.")
        self.done += 1
        self.finished = on_target or self.done == args.updates
        self.kl_coef = self.kl_coef if kl_coef is None else float(kl_coef)
        extra = dict(kl_coef=self.kl_coef, elapsed=self.elapsed, last=self.finished)
        self.run.remember("ppo", self.done, self.trained, self.optimizer, save=self.finished, **extra)


def evaluate_policy(args: Any, inputs: Inputs, run: Run, models: Any) -> Row:
    """The base model and the policy, side by side on held-out queries."""
    updates = run.state["ppo"]["step"]
    run.place = f"evaluation after update {updates - 1}"
    results = {}
    for stage, policy in progress([("before", inputs.base), ("after", models.policy)], "Evaluating"):
        rollout = held_out_rollout(args, inputs, replace(models, policy=policy))
        samples = sample_rows(inputs.codec, rollout, 32, stage=stage, global_step=updates)
        run.log("samples.jsonl", samples)
        show(f"{stage.capitalize()} training, on held-out queries:", samples[:4])
        results[stage] = describe(inputs.codec, rollout)
    run.place = ""
    say(f"\n{f'{args.eval_episodes} held-out episodes':24}{'before':>9}{'after':>9}")
    for name, before in results["before"].items():
        say(f"{name:24}{before:z9.2f}{results['after'].get(name, math.nan):z9.2f}")
    return results


def save_and_evaluate(args: Any, inputs: Inputs, run: Run, models: Any) -> Row:
    """In that order, so that a failing judge does not cost the model. Returns the summary."""
    on_main(save_policy, args, inputs.codec, models.policy, run.folder / "policy")
    if has_adapter(models.policy):
        on_main(save_adapter, args, models.policy, run.folder / "adapter")
    summary = reward_summary(run) | evaluate_policy(args, inputs, run, models)
    if args.eval_interval:
        record_evaluation(args, inputs, run, models, summary["after"], run.state["ppo"]["step"])
        summary["best_policy"] = run.state["best"]
    if args.initial_labels is not None:
        summary["rounds"] = run.state["rounds"]
    return summary


def train(args: Args, algorithm: Callable[..., Row] | None = None) -> Row | None:
    """Load the inputs, and run `experiment`, or another `algorithm`, in the run's folder. Returns the summary."""
    identity = {"algorithm": getattr(algorithm, "__name__", None)}
    if saved := on_main(check_folder, args, Path(str(args.output_dir)), identity):
        args.legacy_data = saved.get("legacy_data", True)
    inputs = load_inputs(args)
    code = read_code(args, algorithm)
    if reward := getattr(args, "reward", None):
        inputs.reward = load_scorer(args, inputs.codec, inputs.base, "--reward", reward)
        if getattr(args, "critic_from_reward", False) and not isinstance(inputs.reward, RewardModel):
            raise UserError("--critic-from-reward needs a reward model of these scripts, with the policy's vocabulary.")
    if args.dry_run:
        return None
    wait_for(range(PartialState().num_processes))  # another machine may still be downloading
    with closing(Run(args, inputs.digests | identity, code)) as run:
        path = run.folder / "summary.json"
        if on_main(path.exists):
            say(f"The run in {run.folder} has already finished.")
            return on_main(lambda: json.loads(path.read_text()))
        try:
            seed_torch(args.seed, "start")
            split_queries(args, inputs)
            with keeping_freed_memory():
                summary = (algorithm or experiment)(args, inputs, run)
        except BaseException as error:
            run.save_last_step()
            if isinstance(error, UserError) and run.place:
                raise UserError(f"{run.place}: {error}") from error
            raise
        on_main(plot_curves, run.folder)
        on_main(write_json, path, summary)  # last, because it marks the run as finished
        outputs = {"Policy": "policy", "Adapter": "adapter", "Reward model": "reward_model", "Curves": "curves.png"}
        paths = {title: run.folder / name for title, name in outputs.items()}
        say("".join(f"\n{title}: {path}" for title, path in paths.items() if path.exists()))
        return summary


# --- The command line -------------------------------------------------------------------------------------------------

MOST_COLLECTED_LABELS = 10_000_000


def check_range(flag: str, value: float, allowed: Any) -> None:
    if allowed.gt is not None and value <= allowed.gt:
        raise UserError(f"{flag} must be more than {allowed.gt:,}, not {value}.")
    if allowed.ge is not None and value < allowed.ge:
        raise UserError(f"{flag} must be at least {allowed.ge:,}, not {value}.")
    if allowed.lt is not None and value >= allowed.lt:
        raise UserError(f"{flag} must be less than {allowed.lt:,}, not {value}.")
    if allowed.le is not None and value > allowed.le:
        raise UserError(f"{flag} must be at most {allowed.le:,}, not {value}.")


def check_common_args(args: Args) -> None:
    for entry in fields(args):
        value = getattr(args, entry.name)
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{flag_of(entry.name)} must be a finite number, not {value}.")
        for note in notes_on(entry.type):
            if isinstance(note, Interval) and value is not None:
                check_range(flag_of(entry.name), value, note)
    if args.truncate_text is not None and args.truncate_after >= args.response_length:
        raise UserError(f"--truncate-after must be below --response-length {args.response_length}.")
    if args.labels and args.labeler:
        raise UserError("--labels and --labeler are two sources of labels. Give one.")
    if not (args.labels or args.labeler or args.judge or getattr(args, "reward", None)):
        raise UserError("there is nothing to learn from. Give --labels, --labeler or --judge.")
    if not (args.labels or getattr(args, "reward", None)) and args.num_labels > MOST_COLLECTED_LABELS:
        raise UserError(f"--num-labels must be at most {MOST_COLLECTED_LABELS:,} where the run collects them.")
    if args.resume and args.output_dir is None:
        raise UserError("--resume needs the --output-dir of the run to continue.")


def check_args(args: Any) -> None:
    check_common_args(args)
    if not hasattr(args, "total_episodes"):  # a reward script
        return
    if args.batch_size % args.minibatches:
        raise UserError(f"--minibatches {args.minibatches} must divide --batch-size {args.batch_size}.")
    if args.kl_target is not None and 0.2 * args.batch_size >= args.kl_horizon:
        raise UserError("--kl-horizon must exceed a fifth of --batch-size, or the coefficient could turn negative.")
    if args.reward and args.labeler:
        raise UserError("--reward takes the place of labels. Drop it or --labeler.")
    if args.initial_labels is not None:
        if args.labels or args.reward:
            raise UserError("--initial-labels collects labels online, which rules out --labels and --reward.")
        if args.num_labels - args.initial_labels < args.retrainings:
            raise UserError("--num-labels must exceed --initial-labels by at least one for each of --retrainings.")


def as_switches(argv: list[str], settings: type[Args]) -> list[str]:
    """`wandb agent` writes a switch as --flag_name=True."""
    switches = {flag_of(entry.name) for entry in fields(settings) if isinstance(entry.default, bool)}
    words = []
    for word in argv:
        flag, _, value = word.replace("_", "-").partition("=")
        spelt = {"true": flag, "false": f"--no-{flag[2:]}"} if flag in switches else {}
        words.append(spelt.get(value.lower(), word))
    return words


def parse_args(argv: list[str], settings: type[Args] = Args) -> Args:
    """Parse twice: for the preset, then on top of it, so that explicit flags win. `settings` may extend Args."""
    argv = as_switches(argv, settings)
    given = tyro.cli(settings, args=[word for word in argv if word not in ("-h", "--help")])
    preset, reason = given.preset, "as asked"
    if preset == "auto":
        has_gpu = PartialState().device.type == "cuda"
        preset, reason = ("paper", "as there is a CUDA GPU") if has_gpu else ("small", "as there is no CUDA GPU")
    defaults = default_args(given.task, preset)
    if settings is not Args:  # its own defaults win over the preset's
        own = inspect.get_annotations(settings)
        defaults = settings(**{name: value for name, value in vars(defaults).items() if name not in own})
    if given.labels or getattr(given, "reward", None):
        defaults.judge = None
    if given.judge or given.labeler or getattr(given, "reward", None):
        defaults.labels = None
    if given.labels and preset == "small":
        defaults.num_labels = 1_000_000_000  # the preset's number is a budget for mock labels
    if given.lora_rank:
        defaults.trainable_layers = None  # adapters are cheap enough for every block
    args = replace(tyro.cli(settings, args=argv, default=defaults), preset=preset)
    for name in "query_prefix", "query_suffix", "start_text", "end_text", "truncate_text":
        if (text := getattr(args, name)) is not None:
            setattr(args, name, text.replace("\\n", "\n"))  # a line break is hard to type in a shell
    say(f"Preset {preset}, {reason}. Task {args.task}, seed {args.seed}, base model {args.base_model}.")
    return args


def launcher() -> tuple[list[str], dict[str, str]]:
    """The options and environment that `accelerate launch` or torchrun was given. Not all of them reach us."""
    with suppress(psutil.Error, AttributeError):
        parent: Any = psutil.Process().parent()
        words = parent.cmdline()
        if re.search(r"accelerate\S* launch|accelerate\S+launch|torchrun|torch\.distributed\.run", " ".join(words[:4])):
            options = [part for word in words[: len(words) - len(sys.argv) + 1] for part in word.split("=")]
            return [option.replace("-", "_").lstrip("_") for option in options], parent.environ()
    return [], dict(os.environ)


def check_launcher() -> None:
    for name in "FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG":
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("1", "true"):
            title = {"DEEPSPEED": "DeepSpeed"}.get(name, name)
            raise UserError(f"{title} (--use_{name.lower()}) is not supported. For a large model, use --lora-rank.")
    options, _ = launcher()
    steps = [value for name, value in itertools.pairwise(options) if name == "gradient_accumulation_steps"]
    if {*steps, os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")} != {"1"}:
        raise UserError("--gradient_accumulation_steps does not apply: batch sizes are global. Set --micro-batch-size.")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("--dynamo_backend is not supported, because the shapes change in every step. Pass --compile.")
    if mixed_precision() not in ("no", "bf16", "fp16"):
        raise UserError(f"--mixed_precision must be bf16, fp16 or no, not {mixed_precision()}.")


def default_threads() -> int:
    """Launchers set OMP_NUM_THREADS=1 unasked, which would leave all cores but one idle."""
    options, environment = launcher()
    if "OMP_NUM_THREADS" in environment or "num_cpu_threads_per_process" in options:
        with suppress(KeyError, ValueError):
            return max(1, int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    cores = joblib.cpu_count(only_physical_cores=True)  # within the affinity mask and a container's quota
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def set_up_process(args: Args) -> None:
    check_launcher()
    state = start_process()
    if int(os.environ.get("WORLD_SIZE", 1)) != state.num_processes:
        raise UserError("several processes were started but did not join one group. On CPUs, set ACCELERATE_USE_CPU=1.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not crash a terminal that lacks its letters
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    huggingface_hub.utils.enable_progress_bars()  # a first download takes a while
    torch.set_num_threads(args.threads or default_threads())
    if state.device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it is no faster, and takes a second to plan each new length


def start_process() -> PartialState:
    """Apple's MPS has never been tried, so it is used only where ACCELERATE_TORCH_DEVICE=mps asks for it."""
    avoids_mps = torch.backends.mps.is_available() and "ACCELERATE_TORCH_DEVICE" not in os.environ
    return PartialState(cpu=avoids_mps or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"))


def forget_run(modules: set[str]) -> None:
    """Also the user's files that were imported since `modules`, so that the next run sees an edit."""
    for name in sys.modules.keys() - modules:
        if Path(vars(sys.modules[name]).get("__file__") or "/").parent in PROCESS.user_folders:
            del sys.modules[name]
    import_file.cache_clear()
    compiled_decoder.cache_clear()
    vars(PROCESS).update(vars(Process()))


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Take over the signals, and afterwards put back all that a run changes, as a notebook would expect."""
    # Huge pages make allocating a large CPU tensor 6 times faster. oneDNN would keep kernels for 1,024 shapes.
    tuning = dict(THP_MEM_ALLOC_ENABLE="1", ONEDNN_PRIMITIVE_CACHE_CAPACITY="16", LRU_CACHE_CAPACITY="16")
    with ExitStack() as undo:
        undo.enter_context(accelerate.utils.patch_environment(**{k: os.environ.get(k, v) for k, v in tuning.items()}))
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        for library in transformers, huggingface_hub:
            undo.callback(library.logging.set_verbosity, library.logging.get_verbosity())
        if transformers.logging.is_progress_bar_enabled():
            undo.callback(transformers.logging.enable_progress_bar)
        if isinstance(sys.stdout, io.TextIOWrapper):
            undo.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
        if not accelerate.state.is_initialized():
            undo.callback(accelerate.state.AcceleratorState._reset_state)
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(forget_run, set(sys.modules))
        forget_run(set(sys.modules))
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                undo.callback(signal.signal, number, signal.signal(number, on_signal) or signal.SIG_DFL)
        yield


def main(
    argv: list[str] | None = None, settings: type[Args] = Args, algorithm: Callable[..., Row] | None = None
) -> Row | None:
    """Given `argv`, returns the summary. As a command it returns None, so that sys.exit(main()) means success.

    A file that imports this one can bring its own `settings`, and an `algorithm` in place of `experiment`.
    """
    words = sys.argv[1:] if argv is None else list(argv)
    args = None
    with borrowed_process():
        try:
            check_launcher()
            start_process()
            args = parse_args(words, settings)
            check_args(args)
            set_up_process(args)
            if args.output_dir is None:
                name = f"{args.task}-seed{args.seed}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
                args.output_dir = on_main(str, Path("runs", name))
                words += ["--output-dir", args.output_dir]
            if args.dry_run:
                say(json.dumps(asdict(args), indent=2, default=str))
            summary = train(args) if algorithm is None else train(args, algorithm)
            return None if argv is None else summary
        except UserError as error:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                print(f"Error: {error}", file=sys.stderr, flush=True)
            sys.exit(2)
        except (KeyboardInterrupt, MemoryError, RuntimeError) as error:
            if re.search("MemoryError|out of memory|can't allocate memory", repr(error)) and args:
                remedy = f"Lower --micro-batch-size from {args.rows_per_pass}; results do not change."
                sys.exit(f"Error: out of memory. {remedy}")
            if not isinstance(error, KeyboardInterrupt) and PROCESS.signalled_at is None:  # or a peer has left
                raise
            precision = [] if mixed_precision() == "no" else ["--mixed_precision", mixed_precision()]
            words = [word for word in words if word != "--resume"]
            command = ["accelerate", "launch", *precision, sys.argv[0], *words, "--resume"]
            say(f"\nInterrupted. To go on from the last checkpoint:\n{shlex.join(command)}")
            sys.exit(130)


# --- Names that version 0.1 had, for programs that import them --------------------------------------------------------

MAY_BE_ZERO = "seed truncate_after held_out_fraction reward_lr lr kl_coef gamma lam vf_coef entropy_coef"
PPO_TERMS = (
    *("loss/total", "loss/policy", "loss/value", "policy/approxkl", "policy/clipfrac", "policy/entropy"),
    *("val/clipfrac", "val/error", "val/vpred"),
)


def uses_bf16() -> bool:
    return mixed_precision() == "bf16"


@functools.cache
def patient_group() -> Any:
    """A process group whose collectives can wait for days."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


if __name__ == "__main__":
    main()
