"""RLHF for stylistic continuation (Ziegler et al. 2019, arXiv 1909.08593): labels -> reward model -> PPO policy.

    accelerate launch train_policy_sentiment.py --seed 1
    accelerate launch train_policy_sentiment.py --task descriptiveness --queries book.txt --books --labels labels.json

The method comes first, in the paper's order. The appendix is machinery, which the method uses like a library:
    rng, draw, sample             random numbers that depend only on the seed and the step; episodes made from them
    Codec, score                  tokens <-> text; the scores of a reward model, a classifier or a function
    LanguageModel, Body, clone    a transformer with and without its output layer; a copy of one to train
    micro_batches, accumulate     this process's share of a batch, a few rows at a time
    prepare, adam_step            accelerate's DDP and mixed precision; an optimizer step on the summed gradient
    Run                           the run's folder: logs, checkpoints, resuming and stopping
    PolicyTraining                the policy loop's bookkeeping: metrics, held-out evaluation, checkpoints
    run.kept                      a dict for values of your own that must survive --resume
The optional package rlhf_tools is imported only where it is used; this file runs without it.

Departures from OpenAI's lm-human-preferences:
- Whitening is over the whole minibatch, not per process, so the result does not depend on the hardware.
- A share of the queries, with their labels, is held out. --num-labels are drawn from the rest, not the file's first.
- The original book passages are lost; the `paper` preset reads windows of BookCorpusOpen.

Shapes: B rows, Q query tokens, P prompt tokens (prefix + query + suffix), R response tokens, T = P + R,
N responses per label, H hidden size, V vocabulary size. Queries are padded on the left, responses on the right.
"""

import argparse
import atexit
import bisect
import copy
import functools
import hashlib
import heapq
import importlib.util
import inspect
import io
import json
import math
import os
import pprint
import random
import re
import shlex
import shutil
import signal
import statistics
import sys
import time
import traceback
import unicodedata
import uuid
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from itertools import chain, cycle, islice, pairwise, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit
from urllib.request import urlopen

import filelock
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import transformers
import tyro
import xxhash
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env, send_to_device
from annotated_types import Interval
from huggingface_hub import cached_assets_path
from packaging.version import Version
from pydantic import AfterValidator, TypeAdapter, ValidationError
from pydantic_core import to_json
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import find_adapter_config_file

# --- Settings ---------------------------------------------------------------------------------------------------------

Task = Literal["sentiment", "descriptiveness"]
DEFAULT_TASK: Task = "sentiment"

Tokens = Sequence[int]
Row = dict[str, Any]

# A field's type says what it allows. A plain int or float allows any finite number.
Count = Annotated[int, Interval(ge=1, le=1_000_000_000_000)]
Size = Annotated[int, Interval(ge=1, le=1_000_000)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Share = Annotated[float, Interval(ge=0, le=1)]
Text = Annotated[str, AfterValidator(lambda text: text.replace("\\n", "\n"))]  # a line break is hard to type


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
    """Use at most this many queries, drawn from the whole source."""
    labels: str | None = None
    """A file, folder, glob, URL or Hub data set. None: the labeler or the judge labels fresh samples."""
    num_labels: Count = 4992
    """How many labels to ask for. With --labels, the most to train on; by default all of your own."""
    judge: str | None = None
    """Stands in for people and makes mock labels: a saved reward model, a sequence classifier or FILE.py:NAME."""
    labeler: str | None = None
    """Picks the best of four samples, in place of the judge: `browser` for you, or FILE.py:NAME for a function."""
    held_out_fraction: Annotated[float, Interval(ge=0, lt=1)] = 0.1
    """The share of the queries, with their labels, that is never trained on, unless the data has its own split."""
    books: bool = False
    """Cut the texts of --queries into passages. --start-text and Project Gutenberg's markers also say so."""
    as_written: bool = False
    """Take labels that only look mistaken, such as a rating of the word "total", in place of refusing them."""

    # Text
    query_length: Size = 64
    """The most tokens in a query. With your own data, the default is its longest query."""
    response_length: Size = 24
    """Tokens sampled per response. With your own labels, the default is a length that nine in ten of them fit."""
    query_prefix: Text = ""
    """The policy reads this before the query; the reward model does not."""
    query_suffix: Text = ""
    """The policy reads this after the query; the reward model does not."""
    start_text: Text | None = None
    """A query starts after the first occurrence of this token."""
    end_text: Text | None = None
    """A query ends with the last occurrence of this token."""
    truncate_text: Text | None = None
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
    normalize_samples: Annotated[int, Interval(ge=2, le=1_000_000)] = 256
    """Base-model samples on which the scores' mean and deviation are set."""
    reward_warmup: Share = 0.0
    """The share of the labels over which the learning rate first rises from zero. The original has none."""
    standardize_ratings: bool = False
    """Divide ratings by their deviation, so that their scale makes no difference. The original does not."""
    score_visible_text: bool = False
    """A reward model reads only up to the end-of-text token, and blanks are penalised. The original does neither."""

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
    penalty_score: float | None = None
    """The score of a penalised response. None: -1 for a reward model, else below the batch's lowest."""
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
    eval_interval: Count | None = None
    """Evaluate on held-out queries every this many updates, and keep the best policy. It needs rlhf_tools."""
    sample_interval: Count = 10
    """Show and log a few samples every this many updates."""

    # Variants that the original does not have
    entropy_coef: NonNegative = 0.0
    """The weight of an entropy bonus."""
    separate_critic: bool = False
    """Give the value head a network of its own instead of the policy's."""
    critic_from_reward: bool = False
    """Use a separate critic that starts as the reward model."""
    reference_model: str | None = None
    """The model from which the KL is measured. None: the base model."""
    max_grad_norm: Positive | None = None
    """Clip the norm of PPO's gradient to this."""
    target_score: float | None = None
    """Stop once an update's mean score reaches this."""
    initial_labels: Count | None = None
    """Go online: ask for this many labels first, and for the rest of --num-labels during PPO. None is offline."""
    retrainings: Size = 19
    """Online, how often the reward model is trained again."""

    # After the paper
    lora_rank: Annotated[int, Interval(ge=1, le=4096)] | None = None
    """Train LoRA adapters of this rank on frozen weights, which all models then share."""
    lora_alpha: Positive = 16.0
    """An adapter's output is scaled by this over the rank."""
    stop_at_eos: bool = False
    """A response ends with its first end-of-text token. --chat turns this on."""
    centre_scores: bool = True
    """With --stop-at-eos, whiten the rewards in a way that neither pays nor charges for length."""
    chat: bool = False
    """Put queries through the tokenizer's chat template, which counts towards --query-length."""
    enable_thinking: bool | None = None
    """Passed on to the chat template. None leaves its own default."""
    judge_format: str | None = None
    """What another project's classifier reads, such as "{prefix}{query}{suffix}{response}{eos}"."""
    judge_class: str | None = None
    """The classifier's good class. None: the one named positive, else the second of two."""
    reward_format: str | None = None
    """As --judge-format, for --reward."""
    reward_class: str | None = None
    """As --judge-class, for --reward."""

    # The run
    output_dir: str = ""
    """Where the run's files go. By default, a new folder under runs/."""
    resume: bool = False
    """Continue the run in --output-dir with its own settings and data, or start it if there is none."""
    save_interval: Count | None = None
    """Also save a checkpoint every this many steps or updates. One is saved every ten minutes in any case."""
    micro_batch_size: Count | None = None
    """Rows per forward pass (8 times as many in sampling, which keeps no activations). None suits the device."""
    threads: Annotated[int, Interval(ge=1, le=4096)] | None = None
    """CPU threads per process. None: your OMP_NUM_THREADS, or else a share of the cores."""
    compile: bool = False
    """Compile the blocks and PPO's decode step, which pays on a GPU. It needs rlhf_tools."""
    encoding: str | None = None
    """Of the text files, such as cp1252 or utf-16. None is UTF-8."""
    dry_run: bool = False
    """Read and check the data and the models, show the settings and some examples, and stop."""
    track: bool = False
    """Send the settings, the metrics and the logged samples to wandb."""
    share_code: bool = False
    """Also send this script and your function files to wandb, and let reports show those files."""
    wandb_project: str = "rlhf-reference"
    """The wandb project."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""

    # Not a flag: the settings that the user has left open, and that may therefore follow the data.
    open_settings: tyro.conf.Suppress[frozenset[str]] = frozenset()
    __pydantic_config__ = {"allow_inf_nan": False}

    @property
    def rows_per_pass(self) -> int:
        tokens = torch.cuda.mem_get_info()[1] // 2**22 if device().type == "cuda" else 600  # 256 for each GiB
        return self.micro_batch_size or 1 + tokens // (self.query_length + self.response_length)

    @property
    def updates(self) -> int:
        return math.ceil(self.total_episodes / self.batch_size)


OPENAI_LABELS = "https://openaipublic.blob.core.windows.net/lm-human-preferences/labels"


def preset_settings(task: str, preset: str) -> Row:
    """Where a preset differs from the defaults in Args."""
    if preset == "paper":
        return dict(
            labels=f"{OPENAI_LABELS}/{task}/offline_5k.json",
            queries="lucadiliello/bookcorpusopen",
            start_text=".",
            end_text=".",
            truncate_text=".",
            normalize_samples=512,
            kl_target=6.0,
        )
    return dict(
        base_model="distilbert/distilgpt2",
        trainable_layers=2,
        judge="distilbert/distilbert-base-uncased-finetuned-sst-2-english" if task == "sentiment" else "word_list",
        query_length=6,
        response_length=12,
        truncate_after=8,
        num_labels=640,
        reward_lr=3e-3,
        reward_batch_size=8,
        normalize_samples=64,
        standardize_ratings=True,
        score_visible_text=True,
        total_episodes=512,
        batch_size=32,
        ppo_epochs=2,
        lr=7e-4,
        kl_target=8.0,
        kl_horizon=64,
        eval_episodes=128,
    )


# --- The task (section 3) ---------------------------------------------------------------------------------------------

# Without a data set, the base model continues these to write its own queries.
OPENINGS = (
    "The film|The book|My father|The old man|When we arrived,|That morning,|The town|Her voice|The food was|Last night|"
    "His house|Our trip|The story|It was|She looked|He said that|We went|I think the|They were|The hotel"
)
WRITTEN_QUERIES = 768
TASK_QUERY_LENGTH: int | None = None  # your own queries are cut only if you give --query-length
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


def trim_query(tokens: list[int], length: int, start: Tokens, end: Tokens) -> list[int]:
    """The original's rule: from after the first `start` to the last `end` that fits. Empty if either is missing."""
    if start:
        starts = [index for index, token in enumerate(tokens) if token in start]
        if not starts:
            return []
        tokens = tokens[starts[0] + 1 :] or tokens
    tokens = tokens[:length]
    while end and tokens and tokens[-1] not in end:
        tokens.pop()
    return tokens


def clean_text(task: str, text: str) -> str:
    """Book passages need no preparation."""
    return text


def fit_query(tokens: list[int], length: int, start: Tokens, end: Tokens, labelled: bool) -> list[int]:
    """A labelled query keeps its end, because that is what its responses continue."""
    return tokens[-length:] if labelled else trim_query(tokens, length, start, end)


# --- Episodes: a query x and a response y (section 2) -----------------------------------------------------------------

PAD = -1  # not a token of any vocabulary, so end-of-text stays an ordinary token


@dataclass
class Query:
    tokens: Tokens
    text: str
    is_cut: bool = False
    messages: list[Row] | None = None  # with --chat
    columns: Row = field(default_factory=dict)  # its row's other fields, such as a reference answer
    held_out: bool = False

    def __post_init__(self) -> None:
        self.tokens = array("i", self.tokens)  # a ninth of a list's memory


@dataclass
class Episodes:
    queries: Sequence[Query]
    tokens: Tensor  # (B, T) prompt and response
    responses: Tensor  # (B, R)
    notes: dict[str, float] = field(default_factory=dict)  # for the log
    placed: Tensor | None = None  # (B, R) the tokens on which a reward function has placed its score, if it has
    made_at: float = field(default_factory=lambda: clock())

    @property
    def mask(self) -> Tensor:
        """(B, R) the tokens that count. In the paper, all do; with --stop-at-eos, those up to the end-of-text token."""
        return self.responses != PAD

    @property
    def is_last(self) -> Tensor:
        """(B, R) the token on which each response ends, and its score lands."""
        return self.mask & ~F.pad(self.mask[:, 1:], (0, 1))


def sampling_logprobs(args: Args, logprobs: Tensor) -> Tensor:
    """(B, V) for top-k or top-p, set the rest to -inf here. The log-probabilities that PPO uses stay the model's."""
    return logprobs


def next_token(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    return pick(logprobs.exp(), uniforms)  # (B, V) -> (B,)


def truncate(responses: Tensor, marks: Tokens, after: int) -> tuple[Tensor, Tensor]:
    """Pad what follows the first of `marks` at index >= `after`. Also says which rows should have one and do not."""
    hits = torch.isin(responses, responses.new_tensor(marks))
    hits[:, :after] = False
    earlier_hits = hits.cumsum(1) - hits.long()
    return responses.masked_fill(earlier_hits > 0, PAD), ~hits.any(1) & bool(marks)


# --- Reward training (section 2, equation 1) --------------------------------------------------------------------------


@dataclass
class Label:
    kind: str  # the field that holds the target: best, score or difference
    query: Query
    responses: list[Tokens]
    target: float

    @property
    def columns(self) -> Row:
        """The row's other fields, such as a margin."""
        return self.query.columns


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
        self.to(device())

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T) -> (B,)"""
        last = (tokens != PAD).cumsum(1).argmax(1)
        hidden = self.body(tokens).take_along_dim(last[:, None, None], 1)[:, 0]  # (B, H)
        return self.gain * self.head(hidden)[:, 0] + self.bias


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
            group["steps"] = group.get("steps", 0) + 1
            group["eps"] = given / math.sqrt(1 - group["betas"][1] ** group["steps"])


def make_adam(model: nn.Module, lr: float = 0.0) -> Optimizer:
    """Any optimizer will do, if it is given `lr`. A parameter group may name an `lr` of its own."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return TensorFlowAdam(weights, lr=lr, eps=1e-5, fused=True)


def reward_step(args: Args, model: nn.Module, optimizer: Optimizer, batch: list[Label], lr: float) -> float:
    """One optimizer step. Returns the mean loss."""
    targets = torch.tensor([label.target for label in batch], dtype=torch.float32, device=device())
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
    schedule = []
    for done in range(0, count, size):
        lr = args.reward_lr * (1 - done / count)
        if args.reward_warmup:
            lr *= min(1, (done + size) / (args.reward_warmup * count))
        schedule.append((order[done : done + size], lr))
    return schedule


def target_statistics(labels: list[Label]) -> tuple[float, float]:
    """The mean and deviation that scores should have before training."""
    require(labels, "no label is left to train on.")
    if labels[0].kind == "best":
        return 0.0, 1.0
    targets = np.array([label.target for label in labels])
    if labels[0].kind == "difference":
        targets = targets / 2
    require(targets.std() > 0, "the labels to train on all have the same value, so there is nothing to learn.")
    return float(targets.mean()), float(targets.std())


def standardized(labels: "Labels") -> "Labels":
    """Ratings and differences in units of their own deviation, so that one learning rate suits every scale."""
    mean, std = target_statistics(labels.trained)
    if labels.trained[0].kind != "score":
        mean = 0.0  # a difference keeps its sign
    trained = [replace(label, target=(label.target - mean) / std) for label in labels.trained]
    held_out = [replace(label, target=(label.target - mean) / std) for label in labels.held_out]
    return replace(labels, trained=trained, held_out=held_out)


@torch.no_grad()
def normalize(args: Args, codec: "Codec", model: RewardModel, episodes: Episodes, mean: float, std: float) -> None:
    """Set gain and bias so that these untruncated samples score with the given mean and deviation."""
    model.gain.fill_(1)
    model.bias.fill_(0)
    scores = score(args, codec, model, episodes, episodes.responses)
    require(scores.std(correction=0) > 0, "the base model's samples score all the same, or not finite.")
    model.gain.copy_(std / scores.std(correction=0))
    model.bias.copy_(mean - model.gain * scores.mean())


def train_reward_model(args: Args, inputs: "Inputs", run: "Run", labels: "Labels", step: Any = None) -> RewardModel:
    """Each call trains a model of its own, by reward_step or another `step`. replace(args, seed=...) varies it."""
    # 1. Start from the base model, with a fresh head, or from where a stopped run stood.
    step = step or reward_step
    model = RewardModel(clone(inputs.base.body), rng(args.seed, "reward head", run.round))
    learner, optimizer = prepare(model, make_adam(model, args.reward_lr), args.reward_lr)
    run.reward_models.append(model)
    stage = run.restore(f"reward{len(run.reward_models)}", model, optimizer)

    # 2. Put its scores on the scale of the labels.
    if args.standardize_ratings:
        labels = standardized(labels)
    if stage["step"] == 0:
        mean, std = target_statistics(labels.trained)
        normalize(args, inputs.codec, model, base_samples(args, inputs, f"before {run.round}"), mean, std)

    # 3. Train for one epoch.
    schedule = reward_schedule(args, len(labels.trained), rng(args.seed, "reward order", run.round))
    for rows, lr in progress(schedule[stage["step"] :], "Reward model"):
        run.start_step(stage)
        rows *= math.ceil(accelerator().num_processes / len(rows))  # so that a short last batch leaves none idle
        loss = step(args, learner, optimizer, [labels.trained[row] for row in rows], lr)
        run.log_reward_step(loss, lr)
        run.end_step(stage, model, optimizer)

    # 4. Give the base model's samples mean 0 and variance 1, so that the KL coefficient means the same in every run.
    if "results" not in stage:
        run.pause()
        results = evaluate_reward_model(args, model, labels.held_out)  # while the scores are still as trained
        normalize(args, inputs.codec, model, base_samples(args, inputs, f"after {run.round}"), 0.0, 1.0)
        run.finish_reward_stage(stage, model, optimizer, results)
    run.labels = labels
    keep_scorer(args, inputs, run, model, stage["results"])
    return model


# --- PPO (section 2, equation 2; Schulman et al. 2017) ----------------------------------------------------------------


class Critic(nn.Module):
    """The value head, on the policy's hidden states or on a body of its own. It starts at zero."""

    def __init__(self, base: "Body", separate: bool) -> None:
        super().__init__()
        self.body = clone(base) if separate else None
        self.head = Fp32Linear(base.width, 1, device=device())
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        if self.body is not None:
            hidden = self.body(tokens[:, :-1])[:, -hidden.shape[1] :]
        return self.head(hidden)[..., 0]  # (B, R)


class ActorCritic(nn.Module):
    """All that PPO trains."""

    def __init__(self, policy: "LanguageModel", critic: Critic) -> None:
        super().__init__()
        self.policy = policy
        self.critic = critic

    def forward(self, tokens: Tensor, length: int, temperature: float | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability, entropy and value at each of the last `length` tokens.

        They are at --temperature, unless another is given: a pretraining loss needs temperature=1.
        """
        logprobs, distributions, hidden = self.policy(tokens, length, temperature)
        entropy = -(distributions.exp() * distributions).sum(-1)
        return logprobs, entropy, self.critic(hidden, tokens)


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

    def respond(self, args: Args, codec: "Codec", queries: Sequence[Query], uniforms: Tensor) -> "Rollout":
        """How the models answer in an evaluation."""
        episodes = sample(args, codec, self.policy, queries, uniforms)
        return make_rollout(args, codec, self, episodes, args.kl_coef)


@dataclass
class Rollout:
    episodes: Episodes
    logprobs: Tensor  # (B, R) this and the next two are 0 outside the mask
    ref_logprobs: Tensor  # (B, R)
    values: Tensor  # (B, R)
    truncated: Tensor  # (B, R) the responses as they were scored
    penalized: Tensor  # (B,)
    scores: Tensor  # (B,)
    judge_scores: Tensor | None  # (B,)
    kl_coef: float
    token_rewards: Tensor  # (B, R) added to the rewards of single tokens; 0 in the paper
    made_at: float = field(default_factory=lambda: clock())

    @property
    def kl(self) -> Tensor:
        """(B,) log pi(y|x) - log rho(y|x), whose mean estimates KL(pi, rho)."""
        return (self.logprobs - self.ref_logprobs).sum(1)

    @property
    def rewards(self) -> Tensor:
        """(B, R) equation 2, spread over the tokens: R(x, y) = r(x, y) - beta * log(pi(y|x) / rho(y|x))."""
        kl_penalty = self.kl_coef * (self.logprobs - self.ref_logprobs)
        return self.episodes.is_last * self.scores[:, None] - kl_penalty + self.token_rewards * self.episodes.mask

    def select(self, rows: Tensor) -> "Rollout":
        """The rows with these indices, in this order. Rejection sampling is one call of this."""
        queries = [self.episodes.queries[row] for row in rows.tolist()]
        selected: Row = {"episodes": Episodes(queries, self.episodes.tokens[rows], self.episodes.responses[rows])}
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, Tensor):
                selected[each.name] = value[rows]
        return replace(self, **selected)


def penalty_score(args: Args, scorer: "Scorer", scores: Tensor) -> float:
    """The paper's -1 suits a normalised reward model. Other scores have any scale, so go below them all."""
    if args.penalty_score is not None:
        return args.penalty_score
    if isinstance(scorer, nn.Module):
        return -1.0
    return scores.min().item() - (scores.std(correction=0).item() or 1.0)


@torch.no_grad()
def make_rollout(args: Args, codec: "Codec", models: Models, episodes: Episodes, kl_coef: float) -> Rollout:
    """For training and for evaluation alike. What only training should see belongs in shape_rewards."""
    # 1. Score each response up to its truncate token. One that lacks it, or should have ended, gets the penalty.
    truncated, penalized = truncate(visible(args, codec, episodes.responses), codec.truncate, args.truncate_after)
    _, unfinished = truncate(episodes.responses, codec.eos, 0)
    penalized |= unfinished
    if args.score_visible_text and isinstance(models.scorer, nn.Module):
        penalized |= blanks(codec, truncated)  # labels hardly ever show a reward model one
    scores = score(args, codec, models.scorer, episodes, truncated)
    scores[penalized] = penalty_score(args, models.scorer, scores)
    judge_scores = None if models.judge is None else score(args, codec, models.judge, episodes, truncated, "judge")

    # 2. Each token's log-probability under the policy and the reference, and the value of the state before it.
    logprobs = torch.zeros(episodes.responses.shape, device=device())
    ref_logprobs = torch.zeros_like(logprobs)
    values = torch.zeros_like(logprobs)
    for rows, tokens in micro_batches(episodes.tokens, args.rows_per_pass):
        ref_logprobs[rows] = models.reference(tokens, args.response_length)[0]
        logprobs[rows], _, hidden = models.policy(tokens, args.response_length)
        values[rows] = models.critic(hidden, tokens) * episodes.mask[rows]
    logprobs, ref_logprobs, values = sum_over_processes(torch.stack([logprobs, ref_logprobs, values]))

    # 3. A score lands on the last token, unless a reward function has placed it on earlier ones.
    moved = torch.zeros_like(logprobs)
    if episodes.placed is not None:
        moved = episodes.placed - episodes.is_last * episodes.placed.sum(1, keepdim=True)
        moved[penalized] = 0

    return Rollout(episodes, logprobs, ref_logprobs, values, truncated, penalized, scores, judge_scores, kl_coef, moved)


def shape_rewards(args: Args, run: "Run", rollout: Rollout) -> Rollout:
    """What PPO learns from: return replace(rollout, scores=..., token_rewards=...) or rollout.select(rows).

    run.inputs has the codec and the judge, and run.models the scorer. Keep any state in run.kept.
    """
    return rollout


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
    earned = rollout.scores + (rollout.token_rewards * mask).sum(1)
    rewards = rollout.rewards - rollout.episodes.is_last * earned[mask.any(1)].mean()
    return rewards * torch.rsqrt(rewards[mask].square().mean() + 1e-12)


def has_signal(rollout: Rollout) -> bool:
    """False while nothing has been learned and all episodes earn the same. Whitening would turn that into drift."""
    totals = rollout.rewards.sum(1)
    return bool(rollout.values.any() or totals.diff().any())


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
    args: Args, models: Models, optimizer: Optimizer, rollout: Rollout, minibatch: Tensor, lr: float
) -> dict[str, float]:
    """One optimizer step on the rows in `minibatch`."""
    episodes = rollout.episodes
    mask = torch.zeros_like(episodes.mask)  # (B, R) the tokens of this minibatch
    mask[minibatch] = episodes.mask[minibatch]

    # 1. Returns and advantages.
    rewards = whiten_rewards(args, rollout, mask) if args.whiten_rewards else rollout.rewards
    if not has_signal(rollout):
        rewards = torch.zeros_like(rewards)
    advantages = gae(rewards * mask, rollout.values * mask, args.gamma, args.lam)
    returns = advantages + rollout.values
    advantages = whiten(advantages, mask=mask)

    # 2. The gradient of the mean loss per token, added up over micro-batches.
    totals = Totals()
    batches = micro_batches(episodes.tokens, args.rows_per_pass, among=minibatch)
    for rows, tokens in accumulate(models.learner, batches):
        logprobs, entropy, values = models.learner(tokens, args.response_length)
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
    args: Args, models: Models, optimizer: Optimizer, rollout: Rollout, update: int, step: Any = None
) -> list[dict[str, float]]:
    """A few shuffled epochs over one rollout, of ppo_step or another `step`. Returns each step's statistics."""
    step = step or ppo_step
    lr = args.lr * (1 - update / args.updates)
    generator = rng(args.seed, "minibatches", update)
    steps = []
    for _ in range(args.ppo_epochs):
        order = torch.from_numpy(generator.permutation(len(rollout.scores))).to(device())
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


def retrain_if_due(args: Args, inputs: "Inputs", run: "Run", models: Models, update: int) -> Row:
    """Label samples of the current policy, and train a new reward model on all labels so far. Returns metrics."""
    for due, wanted in label_rounds(args)[run.round + 1 :]:
        if due == update:
            new = collect_labels(args, inputs, run, models.policy, wanted)
            stale = evaluate_reward_model(args, models.scorer, new.trained + new.held_out)
            run.start_round(update=update, count=wanted.stop, stale_accuracy=stale.get("accuracy"))
            models.scorer = reward_stage(args, inputs, run)
            keep_scorer(args, inputs, run, models.scorer)
    latest = run.state["rounds"][-1]
    return {f"labels/{name}": latest[name] for name in ("count", "stale_accuracy") if latest.get("update") == update}


# --- The experiment ---------------------------------------------------------------------------------------------------


def reward_stage(args: Args, inputs: "Inputs", run: "Run") -> "Scorer":
    """Train on --labels, or on labels of samples, each the best of four. What this returns is saved and optimised."""
    _, wanted = label_rounds(args)[run.round]
    labels = inputs.labels or collect_labels(args, inputs, run, inputs.base, range(wanted.stop))
    return train_reward_model(args, inputs, run, labels)


def make_models(args: Args, inputs: "Inputs", scorer: "Scorer") -> Models:
    """The policy starts as a copy of the base model, which itself is never trained."""
    if args.critic_from_reward and isinstance(scorer, RewardModel):
        critic = Critic(scorer.body, separate=True)
        critic.head.weight.data = (scorer.gain * scorer.head.weight).detach()
        critic.head.bias.data = (scorer.gain * scorer.head.bias + scorer.bias).detach()
    else:
        require(not args.critic_from_reward, "--critic-from-reward needs a reward model of these scripts.")
        critic = Critic(inputs.base.body, args.separate_critic)
    return Models(clone(inputs.base), critic, inputs.reference or inputs.base, scorer, inputs.judge)


def start_training(args: Args, inputs: "Inputs", run: "Run", models: Models) -> "PolicyTraining":
    keep_scorer(args, inputs, run, models.scorer)
    learner = ActorCritic(models.policy, models.critic)
    models.prepared, optimizer = prepare(learner, make_adam(learner, args.lr), args.lr)
    return PolicyTraining(args, inputs, run, models, optimizer)


def train_policy(
    args: Args, inputs: "Inputs", run: "Run", models: Models, step: Any = None, group_size: int = 1
) -> None:
    """PPO. RLOO and GRPO are this loop with another `step`, and with `group_size` responses to each query."""
    training = start_training(args, inputs, run, models)
    for update in training.remaining():
        if args.eval_interval and update % args.eval_interval == 0:
            training.evaluate()
        metrics = retrain_if_due(args, inputs, run, models, update)  # add your own to these, under any name
        training.start_update()

        # 1. Sample a response to each query.
        queries, uniforms = draw_batch(args, inputs.queries, update, group_size)
        episodes = sample(args, inputs.codec, models.policy, queries, uniforms, args.compile)

        # 2. Score the responses, and charge for their KL from the reference.
        rollout = make_rollout(args, inputs.codec, models, episodes, training.kl_coef)
        shaped = shape_rewards(args, run, rollout)

        # 3. Update the policy and the critic.
        steps = ppo_update(args, models, training.optimizer, shaped, update, step)
        training.log(rollout, steps, metrics)

        # 4. Adapt the KL coefficient.
        training.kl_coef = next_kl_coef(args, training.kl_coef, rollout.kl.mean().item())
        training.checkpoint()


def experiment(args: Args, inputs: "Inputs", run: "Run") -> Row:
    """The two stages. Returns the content of summary.json."""
    models = make_models(args, inputs, scorer=inputs.reward or reward_stage(args, inputs, run))
    train_policy(args, inputs, run, models)
    return save_and_evaluate(args, inputs, run, models)


# --- Appendix --- Errors, processes, files and randomness -------------------------------------------------------------

Item = TypeVar("Item")
INSTALL = "In this project's clone, run: pip install ."
HAS_TOOLS = importlib.util.find_spec("rlhf_tools") is not None


class UserError(Exception):
    """A mistake that the user can mend. It is shown without a traceback."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def blame(what: str, errors: Any = (UserError, OSError, ValueError, KeyError)) -> Iterator[None]:
    """Turn `errors` into a UserError that says which file, row or model they are about."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{what}: {error}. {INSTALL}") from error
    except errors as error:
        is_hidden = isinstance(error, RuntimeError) and isinstance(error.__context__, OSError)  # torch.save, disk full
        raise UserError(f"{what}: {error.__context__ if is_hidden else error}") from error


@functools.cache
def accelerator() -> Accelerator:
    # A copy may leave some weights out of its loss, as GRPO does with the critic.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=2))  # while the main process downloads and reads
    return Accelerator(cpu=torch.mps.is_available(), kwargs_handlers=[ddp, patience])  # Apple's GPUs are untried


def device() -> torch.device:
    return accelerator().device


def clock() -> float:
    """Seconds, once the GPU has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def is_url(value: Any) -> bool:
    return isinstance(value, str) and value.lower().startswith(("http://", "https://"))


def public(value: Any) -> Any:
    """A setting as it may be shown or sent. Any part of a URL but its host can hold a token."""
    if not is_url(value):
        return value
    host = re.split("[/?#]", value)[2].rpartition("@")[2]
    return f"{host}#{digest(value)}"


def say(text: str, file: Any = None) -> None:
    """Once for all processes. Users' text must come through !r, which keeps control characters harmless."""
    with suppress(BrokenPipeError, UnicodeError):  # neither a stopped `tee` nor a missing letter may end the run
        if file or accelerator().is_main_process:
            print(text, file=file, flush=True)


def one_line(results: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:z.2f}" for name, value in results.items())


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    return tqdm(items, title, leave=False, disable=not accelerator().is_main_process or None)


def in_batches(function: Callable[[list[Any]], list[Item]], values: Any, title: str) -> Iterator[Item]:
    """The results of `function`, which takes many values at once. A large job gets a process for each CPU thread."""
    options: Row = {}
    if len(values) > 10_000 and sys.platform == "linux":  # elsewhere, each process would need a copy of the values
        options = dict(num_workers=min(16, torch.get_num_threads()), multiprocessing_context="fork")
    own_generator = torch.Generator()  # or the loader would draw from torch's
    loader = DataLoader(values, batch_size=250, collate_fn=function, generator=own_generator, **options)
    return chain.from_iterable(progress(loader, title))


def on_main(function: Callable[..., Item], *arguments: Any) -> Item:
    """Call `function` on the main process only. Every process gets its result, or its UserError."""
    outcome: Any = None
    if accelerator().is_main_process:
        try:
            outcome = function(*arguments)
        except UserError as error:
            outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def sum_over_processes(tensor: Tensor) -> Tensor:
    """Each process fills its own rows of a tensor of zeros, so the sum gives everyone the whole batch."""
    return accelerator().reduce(tensor, "sum")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A file or folder is written beside `path`, and renamed once it is whole."""
    with blame(f"cannot write {path}", Exception):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial", dir=path.parent) as folder:
            partial = Path(folder, path.name)
            yield partial
            if path.is_dir():
                path.rename(Path(folder, "old"))
            partial.replace(path)


def read_json(path: Path) -> Row:
    with blame(f"cannot read {path}", Exception):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def write_json(path: Path, content: Row) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, default=str))


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def rng(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Randomness is derived from where it is used, so resuming or adding processes changes no draw."""
    return np.random.default_rng([seed, index, *purpose.encode()])


def seed_torch(*where: Any) -> None:
    torch.manual_seed(int(digest(*where), 16))


# --- Tokens -----------------------------------------------------------------------------------------------------------


def pad(rows: Sequence[Tokens], left: bool = False) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, True, PAD, "left" if left else "right").to(device())


def readable(text: str) -> str:
    """With one spelling of each accent. A huge text keeps its two ends, because its tokens could take gigabytes."""
    if len(text) > 300_000:
        text = text[:150_000] + text[-150_000:]
    return unicodedata.normalize("NFC", text)


@dataclass
class Codec:
    """Text <-> tokens, and the tokens that the task gives a meaning."""

    tokenizer: Any
    continuing: Any = None  # the tokenizer for text that follows other text
    chat: Any = None  # the template, with --chat
    prefix: Tokens = ()
    suffix: Tokens = ()
    end_tokens: Tokens = ()  # those at which generate() stops
    eos: Tokens = ()  # the same with --stop-at-eos, else none
    start: Tokens = ()  # this and the next two list the spellings of --start-text and so on
    end: Tokens = ()
    truncate: Tokens = ()

    def encode(self, text: str, continues: bool = False) -> list[int]:
        tokenizer = self.continuing if continues else self.tokenizer
        return tokenizer.encode(readable(text), add_special_tokens=False)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """Faster than one at a time, and on all cores."""
        texts = [readable(text) for text in texts]
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode([token for token in tokens if token != PAD])

    def response_text(self, tokens: Tokens) -> str:
        """Up to the first end token, which is what the saved policy writes."""
        stops = {PAD, *self.end_tokens}
        return self.continuing.decode(list(takewhile(lambda token: token not in stops, tokens)))

    @property
    def is_gpt2(self) -> bool:
        return self.tokenizer.convert_tokens_to_ids("<|endoftext|>") == 50256

    def spellings(self, text: str | None) -> list[int]:
        """With GPT-2, exactly one token, as in the original. Elsewhere any token that holds the text, such as `▁.`"""
        if text is None:
            return []
        spelt = [self.continuing.decode([token]) for token in range(len(self.tokenizer))]
        tokens = [token for token, spelling in enumerate(spelt) if text in spelling]
        if self.is_gpt2:
            tokens = [token for token in tokens if spelt[token] == text]
        require(text and tokens, f"{text!r} must be one token of the base model.")
        return tokens


def load_tokenizer(model: Any) -> Any:
    """Truncation is on the left, so that a text that is too long for a classifier keeps its response."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False, truncation_side="left")
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    size = len(model.get_input_embeddings().weight)
    unknown = set(range(size, len(tokenizer))) - special  # some models leave out special tokens that no text needs
    require(not unknown, f"{model.name_or_path} has {size} embeddings, but its tokenizer has {len(tokenizer)} tokens.")
    return tokenizer


def load_codec(args: Args, model: Any) -> Codec:
    """The start, end and truncate texts are looked up later, once the data has settled them."""
    tokenizer = load_tokenizer(model)
    codec = Codec(tokenizer, continuing=tokenizer)
    if args.chat or codec.decode(2 * codec.encode("a")) != "aa":
        from rlhf_tools.features.tokens import Continuation

        continuing = Continuation(tokenizer)  # SentencePiece puts a space before a text, and takes it off again
        codec.continuing = continuing
        if args.chat:
            codec.chat = continuing.chat(args.query_prefix, args.query_suffix, args.enable_thinking)
    ends = [tokenizer.eos_token_id, *np.atleast_1d(model.generation_config.eos_token_id).tolist()]
    if codec.chat:
        ends.insert(0, codec.chat.closing_token)
    else:
        codec.prefix = codec.encode(args.query_prefix)
        codec.suffix = codec.encode(args.query_suffix, continues=True)
    codec.end_tokens = [token for token in ends if token in range(len(tokenizer))]  # a model may name none
    codec.eos = codec.end_tokens if args.stop_at_eos else []
    return codec


# --- Reading rows -----------------------------------------------------------------------------------------------------
# A doubt may refuse, and never decides: no row is changed, joined, split, dropped or moved on a guess.

OPENAI_MIRROR = "https://huggingface.co/datasets/vwxyzjn/lm-human-preferences/resolve/main"
QUERY_FIELDS = ("query", "prompt", "post", "article", "text")
LONGEST_LINE = 10_000_000  # characters; room for a whole book
LONGEST_ARRAY = 500_000_000  # a JSON array is often one line


def download(url: str, path: Path) -> None:
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read()
    except Exception as error:
        if url.startswith(OPENAI_LABELS):
            return download(url.replace(OPENAI_LABELS, OPENAI_MIRROR), path)
        cause = error if isinstance(error, OSError) else type(error).__name__  # the others may quote the URL
        raise UserError(f"cannot fetch it: {cause}. Give a local file; --preset small needs none.") from None
    with atomic(path) as partial:
        partial.write_bytes(content)


def local_copy(url: str, scratch: Path) -> Path:
    """OpenAI's labels never change, so they are fetched once. Any other file is fetched at each start."""
    folder = cached_assets_path("rlhf-reference", "labels") if url.startswith(OPENAI_LABELS) else scratch
    path = folder / (digest(url) + "".join(Path(urlsplit(url).path).suffixes[-2:]))
    if not path.exists():
        download(url, path)
    return path


def read_text(path: Path, encoding: str | None) -> str:
    lines: list[str] = []
    with path.open(encoding=encoding or "utf-8", errors="surrogateescape") as file:
        limit = LONGEST_ARRAY if file.read(2).lstrip("\ufeff").startswith("[") else LONGEST_LINE
        file.seek(0)
        while line := file.readline(limit):
            where = f"line {len(lines) + 1}"
            require(len(line) < limit, f"{where} is over the limit of {limit:,} characters.")
            is_text = not re.search("[\0\udc80-\udcff]", line)
            require(is_text, f"{where} is not {encoding or 'UTF-8'} text. Name the file's encoding with --encoding.")
            lines.append(line.removeprefix("\ufeff"))
    return "".join(lines).strip()


def parse_json(text: str) -> list[Any]:
    """The items of an array, or values one after another, as in JSON Lines."""
    decoder = json.JSONDecoder(parse_int=functools.cache(int), strict=False)  # sharing ids saves 1 GB on TL;DR's labels
    gap = re.compile(r"[^\s,]|\Z")
    rows: list[Any] = []
    end = 0
    while end < len(text):
        with blame(f"row {len(rows) + 1} is not valid JSON, or is nested too deeply", (ValueError, RecursionError)):
            value, end = decoder.raw_decode(text, end)
        rows += value if isinstance(value, list) else [value]
        end = next(gap.finditer(text, end)).start()
    return [row if isinstance(row, dict) else {"text": row} for row in rows]


def file_rows(args: Args, source: str, labelled: bool) -> Iterable[Row]:
    """Of JSON, JSON Lines, or a text that is nothing but a query on each line. The package parses all other formats."""
    path = Path(source).expanduser()
    suffix = path.suffix if path.is_file() else None
    if suffix in (".json", ".jsonl"):
        return parse_json(read_text(path, args.encoding))
    if suffix == ".txt" and not labelled and not args.books:
        text = read_text(path, args.encoding)
        first_words = re.findall(r"\w+", text.partition("\n")[0].lower())
        may_be_a_table = "\t" in text or set(first_words) & set(QUERY_FIELDS) or text.startswith(("[", "{"))
        may_be_a_book = re.search(r"\n\s*\n|\*\*\*", text)
        if not may_be_a_table and not may_be_a_book:
            return [{"query": line.strip()} for line in text.split("\n")]
    require(HAS_TOOLS, f"alone, this script reads only JSON, JSON Lines and plain lines of text. {INSTALL}")
    from rlhf_tools.data import reader

    books = None if "books" in args.open_settings else args.books
    return reader.read_rows(source, labelled, args.task, args.chat, args.encoding, books)


def source_rows(args: Args, source: str, labelled: bool) -> Iterator[Row]:
    """Of a file, a URL or a Hub data set. A data set is read shard by shard, and never held whole."""
    name, config, split, *_ = f"{source}::".split(":")
    if is_url(source):
        with TemporaryDirectory() as scratch:
            yield from file_rows(args, str(local_copy(source, Path(scratch))), labelled)
    elif re.fullmatch(r"\w[\w.-]*/[\w-]+", name) and not Path(name).exists():
        import datasets

        for shard in datasets.load_dataset(name, config or None, split=split or "train").cache_files:
            yield from datasets.IterableDataset.from_file(shard["filename"])
    else:
        yield from file_rows(args, source, labelled)


# --- Checking rows ----------------------------------------------------------------------------------------------------

TRAINING_SPLITS = ("train", "training")
HELD_OUT_SPLITS = (
    "test",
    "testing",
    "validation",
    "valid",
    "valid1",
    "valid2",
    "val",
    "dev",
    "eval",
    "heldout",
    "holdout",
)
BOOK_LENGTH = 20_000  # characters, from which a `text` looks like a book


@dataclass(slots=True)
class Entry:
    """A row that has passed the check of its layout."""

    place: str  # its line or row, for messages
    query: Any  # text, GPT-2's token ids as in the original's labels, or with --chat messages
    columns: Row  # its other fields
    held_out: bool | None = None  # as its `split` says
    is_book: bool = False
    kind: str = ""  # this and the rest are a label's
    responses: Sequence[Any] = ()
    target: float | None = None

    @property
    def has_query(self) -> bool:
        return not isinstance(self.query, str) or bool(self.query.strip())

    def rank(self) -> int:
        """A number that looks random and depends only on what the row holds. It orders rows, whatever the file did."""
        columns = [f"{name} {self.columns[name]}" for name in sorted(self.columns)]
        content = f"{self.query} {self.responses} {self.target} {columns}"
        return xxhash.xxh3_64_intdigest(content.encode(errors="replace"))


def is_ids(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return {type(item) for item in value} == {int} and min(value) >= 0


def checked_text(args: Args, value: Any) -> Any:
    if value is None:
        return ""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):
        require(args.chat, "it has chat messages, which need --chat.")
    elif isinstance(value, str):
        value.encode()  # half an emoji fails here, by its row, and not in the tokenizer
    else:
        require(is_ids(value), f"{value!r:.60} is neither text nor a list of GPT-2 token ids.")
    return value


def label_fields(row: Row) -> tuple[list[str], str]:
    """The fields of a label's responses, and the field of its target."""
    if "chosen" in row and "rejected" in row:
        return ["chosen", "rejected"], "best"
    numbered = [name for name in row if re.fullmatch(r"sample\d+", name)]
    samples = [f"sample{index}" for index in range(len(numbered))]
    if "best" in row and len(samples) > 1 and set(samples) == set(numbered):
        return samples, "best"
    if "difference" in row and set(numbered) == {"sample0", "sample1"}:
        return samples, "difference"
    if "score" in row and "sample" in row:
        return ["sample"], "score"
    raise UserError(
        f"the fields {list(row)[:10]} are no known layout. Beside the query, give chosen and rejected; sample0, "
        "sample1, ... and best (from 0); sample and score; or sample0, sample1 and difference."
    )


def named_side(split: Any) -> bool | None:
    """Whether a row's `split` says that it is held out. None if it has none."""
    name = re.sub(r"[\s_-]", "", "" if split is None else str(split)).lower()
    known = TRAINING_SPLITS + HELD_OUT_SPLITS
    require(not name or name in known, f"the split {split!r} is none of {', '.join(known)}. Rename it, or its file.")
    return name in HELD_OUT_SPLITS if name else None


def check_row(args: Args, row: Row, labelled: bool, place: str = "a row") -> Entry:
    """The one check of a row's layout, whatever format it came in."""
    for name in row:
        plain = re.sub(r"[\s_-]", "", name).lower()
        is_ours = plain in (*QUERY_FIELDS, "split") or re.fullmatch(r"sample\d+", plain)
        require(name == plain or not is_ours, f"alone, this script needs {name!r} spelt {plain!r}. {INSTALL}")
    entry = Entry(place, "", dict(row), named_side(row.get("split")))
    if not labelled:
        is_marked = entry.columns.pop("is_book", False)  # by the package, which has seen Project Gutenberg's markers
        entry.is_book = is_marked or args.books
    else:
        names, entry.kind = label_fields(row)
        entry.responses = [checked_text(args, entry.columns.pop(name)) for name in names]
        target = 0 if names[0] == "chosen" else entry.columns.pop(entry.kind)
        if target is not None:
            is_number = type(target) in (int, float) and math.isfinite(target)
            require(is_number, f"{entry.kind} must be a number, not {target!r:.40}.")
            require(entry.kind != "best" or target in range(len(names)), f"best is {target:g}; it must count from 0.")
            entry.target = float(target)
    given = [name for name in QUERY_FIELDS if name in row]
    require(given or entry.kind == "score", f"it has none of the fields {QUERY_FIELDS}, only {list(row)[:10]}.")
    if given:
        filled = [name for name in given if row[name] is not None]
        entry.query = checked_text(args, entry.columns.pop((filled or given)[0]))
    return entry


def converter_for(source: str) -> str:
    return shlex.join(["rlhf-convert", public(source), "converted.jsonl"])


def read_entries(args: Args, source: str, labelled: bool) -> Iterator[Entry]:
    converter = converter_for(source) if labelled else f"{converter_for(source)} --prompts-only"
    with blame(public(source), Exception):
        for number, row in enumerate(source_rows(args, source, labelled), 1):
            place = getattr(row, "place", f"row {number}")
            try:
                if HAS_TOOLS:
                    from rlhf_tools.data import reader

                    row = reader.in_own_fields(row, labelled, args.chat)  # other spellings of our names and numbers
                entry = check_row(args, row, labelled, f"{public(source)}: {place}")
            except (UserError, ValueError) as error:
                raise UserError(f"{place}: {error}\nFor other layouts, run `{converter}`.") from error
            may_be_a_book = "text" in row and "text" not in entry.columns and len(entry.query) > BOOK_LENGTH
            if may_be_a_book and "books" in args.open_settings:
                advice = "Say which it is, with --books or --no-books."
                require(labelled or entry.is_book, f"{place} is as long as a book. {advice}")
            yield entry


def points_at_columns(entry: Entry) -> bool:
    """Whether its responses are such as `left` and `right`, beside columns such as text_left and text_right."""
    first, second = (str(response).strip().lower() for response in entry.responses)
    names = {name.lower() for name in entry.columns}
    twins = {name.removesuffix(first) + second for name in names if name.endswith(first)}
    return len({first, second} - {""}) == 2 and not twins.isdisjoint(names)


def may_be_a_prompt(name: str, value: Any) -> bool:
    """Whether a column holds words, and is no note such as a rater's name."""
    if not value or re.search(r"(?i)(id|name|date|time|url|split)$|rater|annotator|author|user|worker|model", name):
        return False
    is_named_so = re.search("(?i)input|question|instruction|context|system|title|topic|messages", name)
    has_words = re.search(r"[^\W\d]\W? +\S|[\u2e80-\ud7af]{3}", str(value))
    return bool(is_named_so or has_words)


def doubt_about_row(entry: Entry, converter: str) -> str | None:
    """Why a label may not be what it seems to be."""
    texts = [text.strip().lower() for text in (entry.query, *entry.responses) if isinstance(text, str)]
    for text in texts:
        if re.match(r"""\[\s*(\{\s*["'](role|content)|(\d+, ?)*\d{3,}(, ?\d+)+\]$)""", text):
            return "a text looks like a list of messages or token ids. Save such lists as JSON"
        if entry.kind != "best" and re.fullmatch(r"((grand )?total|sum|average|mean):?", text):
            return "it looks like a sheet's total. Delete it"
    if len(entry.responses) == 2 and points_at_columns(entry):
        return f"its responses seem to point at other columns. Run `{converter}`"
    for name, value in entry.columns.items():
        if not entry.has_query and may_be_a_prompt(name, value):
            return f"it has no query, though {name!r} holds text. Run `{converter}`, perhaps with --prompt"
    return None


def repeats_its_query(entry: Entry) -> bool:
    return entry.has_query and all(str(response).startswith(str(entry.query)) for response in entry.responses)


def doubt_about_labels(entries: list[Entry], converter: str) -> str | None:
    """The same, where only the whole file shows it."""
    if all(repeats_its_query(entry) for entry in entries):
        return f"every response starts with its query. Run `{converter} --drop-repeated-prompt`"
    starts = {str(text)[:9].strip().lower() for entry in entries for text in entry.responses} - {""}
    if len(starts) > 1 and (starts <= {"true", "false"} or starts <= {"0", "1", "2"}):
        return f"the responses are only truth values or indices, which seem to say which one won. Run `{converter}`"
    winners = [entry.target for entry in entries if entry.target is not None]
    if entries[0].kind == "best" and 0 not in winners and len(set(winners)) > 1:
        chance_of_that = (1 - 1 / len(entries[0].responses)) ** len(winners)
        if chance_of_that < 1e-6:
            return "no label's best is 0, so it seems to count from 1. It must count from 0"
    return None


def read_labels(args: Args, source: str) -> list[Entry]:
    """All the rows of --labels, unless one is in doubt."""
    entries = list(read_entries(args, source, labelled=True))
    require(entries, f"{public(source)}: it is empty.")
    converter = converter_for(source)
    needs_queries = entries[0].kind != "score" or any(entry.has_query for entry in entries)
    for entry in entries:
        is_alike = (entry.kind, len(entry.responses)) == (entries[0].kind, len(entries[0].responses))
        require(is_alike, f"{entry.place}: the labels differ in their kind, or in their number of responses.")
        if needs_queries and any(entry.responses) and not args.as_written:
            advice = f"For the one above it, run `{converter} --fill-down`; or if it is right, pass --as-written."
            require(entry.has_query, f"{entry.place}: its query is empty. {advice}")
        if not args.as_written and "sampled_tokens" not in entry.columns:  # a run's own labels are beyond doubt
            doubt = doubt_about_row(entry, converter)
            require(not doubt, f"{entry.place}: {doubt}; or if it is right, pass --as-written.")
    if not args.as_written:
        doubt = doubt_about_labels(entries, converter)
        require(not doubt, f"{public(source)}: {doubt}; or if it is right, pass --as-written.")
    return entries


def passages(args: Args, book: Entry) -> list[Entry]:
    """With --start-text, windows that never overlap, as in the original. Otherwise, the book's paragraphs."""
    text = as_text(book.query).replace("\r", "")
    paragraphs = text.split("\n\n" if "\n\n" in text else "\n")
    parts = [paragraph.replace("\n", " ").strip() for paragraph in paragraphs if paragraph]
    if args.start_text:
        text = "\n".join(parts)
        width = 8 * args.query_length  # characters: room for the end of a sentence, and for a query after it
        parts = [text[start : start + width] for start in range(0, len(text), width)]
    return [Entry(book.place, part, book.columns, book.held_out, is_book=True) for part in parts]


def drawn_queries(args: Args, entries: Iterable[Entry]) -> list[Entry]:
    """At most --max-queries from all the entries, without repeats. Every seed draws the same."""
    parts = chain.from_iterable(passages(args, entry) if entry.is_book else [entry] for entry in entries)
    drawn = heapq.nsmallest(args.max_queries, parts, key=Entry.rank)
    return list({entry.rank(): entry for entry in drawn}.values())


# --- Queries and labels -----------------------------------------------------------------------------------------------

OPENAI_PAD = 50259
LONGEST_QUERY = 8192  # tokens; longer ones can take all memory, so they need an explicit --query-length


@dataclass
class Labels:
    trained: list[Label]
    held_out: list[Label]
    skipped: int = 0

    def counts(self) -> dict[str, int]:
        counts = {"trained": len(self.trained), "held_out": len(self.held_out), "skipped": self.skipped}
        return {"read": sum(counts.values()), **counts}


@dataclass
class Data:
    """What a run has made of --labels and --queries. It keeps this, so that it can resume without them."""

    notes: Row  # the sources' digests, and how many labels were read
    labels: list[Label]
    queries: list[Query]

    def save(self, path: Path) -> None:
        with atomic(path) as partial, partial.open("wb") as file:
            file.writelines(to_json(item, fallback=list) + b"\n" for item in (self.notes, *self.labels, *self.queries))


def load_data(path: Path, expected_checksum: str | None) -> Data:
    with blame(f"{path} is damaged"), path.open("rb") as file:
        require(expected_checksum in (None, checksum(path)), "its checksum is not the one in args.json.")
        notes = json.loads(next(file))
        adapter: TypeAdapter[Any] = TypeAdapter(Label | Query)
        items = [adapter.validate_json(line) for line in file]
    labels = [item for item in items if isinstance(item, Label)]
    return Data(notes, labels, items[len(labels) :])


def unpadded(ids: list[int]) -> list[int]:
    return [token for token in ids if token != OPENAI_PAD]


@functools.cache
def gpt2_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


def as_text(value: Any) -> Any:
    return gpt2_tokenizer().decode(unpadded(value)) if is_ids(value) else value


def query_tokens(args: Args, codec: Codec, values: list[Any], only_the_start: bool) -> list[list[int]]:
    """With `only_the_start`, text that lies far beyond --query-length is neither cleaned nor tokenized."""
    if codec.is_gpt2 and all(is_ids(value) for value in values):
        return [unpadded(value) for value in values]
    texts = [as_text(value) for value in values]
    reach = 5 * args.query_length + 300 if only_the_start else None
    rows = codec.encode_all([clean_text(args.task, text[:reach]) for text in texts])
    for index, text in enumerate(texts):
        if reach and len(text) > reach and len(rows[index]) < args.query_length + 16:  # its start was not enough
            rows[index] = codec.encode(clean_text(args.task, text))
    return rows


def cut_queries(args: Args, codec: Codec, labelled: bool, values: list[Any]) -> list[tuple[Tokens, str, bool]]:
    """Each one's tokens, their text, and whether it was cut."""
    queries: list[tuple[Tokens, str, bool]] = []
    for whole in query_tokens(args, codec, values, only_the_start=not (labelled or codec.start)):
        tokens = fit_query(whole, args.query_length, codec.start, codec.end, labelled)
        text = codec.decode(tokens)
        while text.endswith("\ufffd") and tokens[-4:] != whole[-4:]:  # the cut fell inside a character
            tokens.pop()
            text = codec.decode(tokens)
        queries.append((array("i", tokens), text, tokens != whole))
    return queries


def make_queries(args: Args, codec: Codec, entries: Sequence[Entry], labelled: bool = False) -> list[Query]:
    """One for each entry, cut to --query-length. It has no tokens if it is empty, or lacks its start or end text."""
    queries = []
    if codec.chat:
        for entry in entries:
            with blame(entry.place):
                queries.append(Query(**codec.chat.fit(as_text(entry.query), args.query_length), columns=entry.columns))
        return queries
    values = [entry.query for entry in entries]
    results = in_batches(functools.partial(cut_queries, args, codec, labelled), values, "Preparing queries")
    for (tokens, text, is_cut), entry in zip(results, entries, strict=True):
        queries.append(Query(tokens, text, is_cut, None, entry.columns))
    return queries


def make_response(codec: Codec, query: Any, value: Any) -> list[int]:
    """With --stop-at-eos it ends as a sampled one does, because that is where the reward model is read."""
    if is_ids(value) and codec.is_gpt2:
        return unpadded(value)
    text = as_text(value)
    if codec.chat:
        text = codec.chat.answer(text)
    elif re.match(r"\S[^\W\u2e80-\uffff]", str(query)[-1:] + text[:1]):  # two words would touch
        text = " " + text
    if not text:
        return []
    return [*codec.encode(text, continues=bool(query)), *codec.eos[:1]]


def response_tokens(args: Args, codec: Codec, entry: Entry) -> list[Tokens]:
    """A run's labels.jsonl also has the tokens that were sampled, which text alone can leave open."""
    sampled = entry.columns.get("sampled_tokens", [])[-len(entry.responses) :]
    if sampled and [codec.response_text(tokens) for tokens in sampled] == entry.responses:
        return [row[row != PAD].tolist() for row in visible(args, codec, pad(sampled))]
    return [make_response(codec, entry.query, value) for value in entry.responses]


def make_labels(args: Args, codec: Codec, entries: list[Entry], responses: list[list[Tokens]]) -> list[Label]:
    labels = []
    for entry, query, tokens in zip(entries, make_queries(args, codec, entries, labelled=True), responses, strict=True):
        query.held_out = bool(entry.held_out)
        query.columns = {name: value for name, value in entry.columns.items() if name != "sampled_tokens"}
        labels.append(Label(entry.kind, query, tokens, math.nan if entry.target is None else entry.target))
    return labels


def says_something(label: Label) -> bool:
    """False if it has no answer, a text is empty, or its responses are all the same."""
    if math.isnan(label.target) or not all(label.responses):
        return False
    differ = any(response != label.responses[0] for response in label.responses)
    return label.kind == "score" or (differ and bool(label.query.tokens))


def sorted_labels(args: Args, labels: list[Label], read: int) -> Labels:
    """By side, and within --num-labels."""
    trained = [label for label in labels if not label.query.held_out]
    if len(trained) > args.num_labels:
        generator = random.Random(0)  # every seed draws the same
        trained = heapq.nsmallest(args.num_labels, trained, key=lambda _: generator.random())
    held_out = [label for label in labels if label.query.held_out]
    result = Labels(trained, held_out, read - len(trained + held_out))
    report = "Labels: {read} read, {trained} to train on, {held_out} held out, {skipped} empty, undecided or surplus."
    say(report.format_map(result.counts()))
    return result


# --- The split, and the lengths ---------------------------------------------------------------------------------------


def place_of(text: Any) -> float:
    """A number in [0, 1) that depends only on a text's words, so that twins, seeds and tokenizers all agree."""
    words = unicodedata.normalize("NFKC", str(as_text(text))).casefold().split()
    return int(digest(words), 16) / 2**64


def has_own_split(args: Args, entries: list[Entry]) -> bool:
    held_out = [entry for entry in entries if entry.held_out]
    if not held_out:
        return False
    for entry in entries:
        require(entry.held_out is not None, f"{entry.place} has no split, though other rows have.")
    if len(held_out) == len(entries) and "held_out_fraction" in args.open_settings:
        raise UserError(f"{entries[0].place} and all others are held out. To split them, give --held-out-fraction.")
    return len(held_out) < len(entries)


def low_places(args: Args, places: list[float]) -> list[bool]:
    """Which of these to hold out: those below --held-out-fraction, but never all, and never none."""
    different = sorted(set(places))
    if not args.held_out_fraction or len(different) < 2:
        return [False] * len(places)
    limit = max(args.held_out_fraction, different[1])
    limit = min(limit, different[-1])
    return [place < limit for place in places]


def split(args: Args, entries: list[Entry], queries: list[Query], sides: dict[float, bool]) -> None:
    """Hold out what the data's own split says; or else queries with a low place, or labels by their responses.

    `sides` has the side of each query so far. One that reads like another, if only once it is cut, joins that one.
    """
    places = [place_of(entry.query) for entry in entries]
    if has_own_split(args, entries):
        held_out = [bool(entry.held_out) for entry in entries]
        sides |= {place_of(query.text): side for query, side in zip(queries, held_out, strict=True)}
    elif len(set(places)) == 1:
        answers = [sorted(str(as_text(response)) for response in entry.responses) for entry in entries]
        held_out = low_places(args, [place_of(" ".join(texts)) for texts in answers])
    else:
        if any(entry.held_out is None for entry in entries):  # then a row that says `train` means it
            sides |= {
                place_of(query.text): False
                for entry, query in zip(entries, queries, strict=True)
                if entry.held_out is False
            }
        pairs = zip(queries, low_places(args, places), strict=True)
        held_out = [sides.setdefault(place_of(query.text), side) for query, side in pairs]
        are_split = len(set(held_out)) == 2 or not args.held_out_fraction or not entries
        require(
            are_split, "the queries cannot be split: they are alike once they are cut, or all on one side as labels."
        )
    for query, side in zip(queries, held_out, strict=True):
        query.held_out = side


def choose(args: Args, reason: str, **settings: Any) -> None:
    """Set those of the settings that the user has left open, and say what that changes. The first choice stands."""
    for name, value in settings.items():
        if name in args.open_settings and value != getattr(args, name):
            say(f"Using --{name.replace('_', '-')} {value!r}, {reason}.")
            setattr(args, name, value)
    args.open_settings -= set(settings)


def widest(args: Args, context: int) -> Args:
    """The settings under which queries are tokenized. An open --query-length is as large as it can be."""
    wide = copy.copy(args)
    if "query_length" in args.open_settings:
        wide.query_length = min(context - args.response_length, TASK_QUERY_LENGTH or LONGEST_QUERY)
    return wide


def require_whole(args: Args, codec: Codec, entry: Entry, query: Query) -> None:
    """A query is cut only if the user or the task has asked for that."""
    if TASK_QUERY_LENGTH or codec.start or codec.end:
        return
    if query.is_cut and "query_length" in args.open_settings:
        too_long = f"its query is more than the model can read, or over {LONGEST_QUERY} tokens"
        raise UserError(f"{entry.place}: {too_long}. To cut it, give --query-length.")


def prepare_labels(args: Args, codec: Codec, context: int, entries: list[Entry]) -> list[tuple[Entry, Label]]:
    """Those that say something. They are whole, unless the user has given a length."""
    responses = [response_tokens(args, codec, entry) for entry in entries]
    if "response_length" in args.open_settings:
        lengths = [len(tokens) for tokens in chain(*responses) if tokens]
        usual = math.ceil(np.quantile(lengths or [args.response_length], 0.9))
        choose(args, "which nine in ten labelled responses fit", response_length=min(usual, context * 3 // 4))
    else:
        responses = [[tokens[: args.response_length] for tokens in group] for group in responses]
    pairs = list(zip(entries, make_labels(widest(args, context), codec, entries, responses), strict=True))
    for entry, label in pairs:
        length = len(label.query.tokens) + max(len(tokens) for tokens in label.responses)
        too_long = f"it is more than the {context} tokens that the model reads"
        require(length <= context, f"{entry.place}: {too_long}. To cut it, give --response-length or --query-length.")
        require_whole(args, codec, entry, label.query)
    pairs.sort(key=lambda pair: pair[0].rank())
    return [(entry, label) for entry, label in pairs if says_something(label)]


def prepare_queries(args: Args, codec: Codec, context: int, entries: list[Entry]) -> list[tuple[Entry, Query]]:
    """Those that are not empty."""
    pairs = list(zip(entries, make_queries(widest(args, context), codec, entries), strict=True))
    for entry, query in pairs:
        require_whole(args, codec, entry, query)
    return [(entry, query) for entry, query in pairs if query.tokens]


def find_marks(args: Args, codec: Codec) -> None:
    codec.start = codec.spellings(args.start_text)
    codec.end = codec.spellings(args.end_text)
    codec.truncate = codec.spellings(args.truncate_text)


def read_sources(args: Args) -> tuple[list[Entry], list[Entry]]:
    """The labels and the queries. A preset's lengths, marks and rates were made for its own data, and give way."""
    labels = read_labels(args, args.labels) if args.labels else []
    are_openais = args.preset == "paper" and all(is_ids(entry.query) for entry in labels)
    if labels and are_openais:
        args.open_settings -= {"response_length", "truncate_text"}
    elif labels:
        choose(args, "as the labels are your own", queries=None, num_labels=len(labels), truncate_text=None)
        if args.preset == "small":  # at its high rate, the first step can wreck a model of ratings
            choose(args, "as the labels are your own", reward_warmup=0.3)
    is_the_presets = args.queries and args.queries == preset_settings(args.task, args.preset).get("queries")
    if args.start_text and (is_the_presets or "start_text" not in args.open_settings):
        choose(args, "as passages start at --start-text", books=True)
    queries = drawn_queries(args, read_entries(args, args.queries, labelled=False)) if args.queries else []
    if is_the_presets or any(entry.is_book for entry in queries):
        args.open_settings -= {"query_length"}
    else:
        choose(args, "as the queries are no books", start_text=None, end_text=None, truncate_text=None)
    return labels, queries


def read_data(args: Args, codec: Codec, context: int) -> tuple[Args, Data]:
    """The settings as the data leaves them, and the data: read, tokenized and split."""
    label_entries, query_entries = read_sources(args)
    find_marks(args, codec)
    labels = prepare_labels(args, codec, context, label_entries)
    queries = prepare_queries(args, codec, context, query_entries)
    require(labels or not args.labels, "no label is left to train on: each is undecided, or has equal responses.")
    require(queries or not args.queries, "every query is empty, or lacks --start-text or --end-text.")

    # A source with its own split comes first, so that the other follows it.
    sources = [[(entry, label.query) for entry, label in labels], queries]
    sides: dict[float, bool] = {}
    if any(entry.held_out for entry in query_entries):
        sources.reverse()
    for pairs in sources:
        split(args, [entry for entry, _ in pairs], [query for _, query in pairs], sides)
    if labels and args.held_out_fraction:
        is_split = any(label.query.held_out for _, label in labels)
        require(is_split, "there are too few labels to hold one out. To do without, give --held-out-fraction 0.")

    labelled = [label.query for _, label in labels if label.query.tokens]
    pool = [query for _, query in queries]
    if not pool:
        pool = list({(query.text, query.held_out): query for query in labelled}.values())
    if args.held_out_fraction and not any(query.held_out for query in pool):  # there is only one query
        pool += [replace(query, held_out=True) for query in pool]
    if pool:
        choose(args, "for the longest query", query_length=max(len(query.tokens) for query in labelled + pool))
    notes = {
        "labels": digest(sorted(entry.rank() for entry in label_entries)),
        "queries": digest([entry.rank() for entry in query_entries]),
        "labels_read": len(label_entries),
    }
    return args, Data(notes, [label for _, label in labels], pool)


# --- Models -----------------------------------------------------------------------------------------------------------


class Fp32Linear(nn.Linear):
    """For every head: GPT-2's logits are near -100, where bf16 has steps of 0.5, and TF32 of 0.06."""

    def forward(self, inputs: Tensor) -> Tensor:
        matmul = torch.backends.cuda.matmul
        precision = matmul.fp32_precision
        matmul.fp32_precision = "ieee"
        try:
            with torch.autocast(inputs.device.type, enabled=False):
                return super().forward(inputs.float().contiguous())  # a slice would be multiplied row by row
        finally:
            matmul.fp32_precision = precision


def is_usual(auto_class: Any, name: str) -> bool:
    """Whether transformers can load it as it is. An adapter, or a family without such a class, needs the package."""
    if find_adapter_config_file(name):
        return False
    family = type(AutoConfig.from_pretrained(name, trust_remote_code=False))
    if auto_class is AutoModelForCausalLM:
        return family in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return family in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def load_pretrained(auto_class: Any, name: str) -> Any:
    """In fp32, without dropout, pickles or remote code, and with no weight left at random."""
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "true"  # or transformers asks the Hub to convert a pickled model
    load = auto_class.from_pretrained
    if not is_usual(auto_class, name):
        from rlhf_tools.features.loading import unusual_loader

        load = unusual_loader(auto_class)
    model, info = load(
        name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    require(not info["missing_keys"], f"it has no weights for {info['missing_keys']}.")
    require("score.weight" not in info["unexpected_keys"], "it is a reward model, and its head would be lost.")
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        exact = Fp32Linear(head.in_features, head.out_features, device="meta")
        exact.weight = head.weight
        exact.bias = head.bias
        model.set_output_embeddings(exact)
    model.get_input_embeddings().padding_idx = None  # the pad id is often end-of-text, which must be trained
    model.to(device()).eval()
    if HAS_TOOLS:
        from rlhf_tools.speed.models import speed_up

        speed_up(model)  # beneath the model's forward; it changes nothing but rounding
    return model


def clone(model: Any) -> Any:
    """A copy whose frozen weights use the original's memory."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.detach(), False) for weight in frozen})


def call(model: Any, tokens: Tensor, new: int, **options: Any) -> Any:
    """The model's own forward pass on the `new` last tokens of padded rows. A cache must hold the earlier ones."""
    real = (tokens != PAD).long()
    positions = (real.cumsum(1) - 1).clamp(min=0)
    with accelerator().autocast():
        return model(tokens[:, -new:].clamp(min=0), attention_mask=real, position_ids=positions[:, -new:], **options)


class Body(nn.Module):
    """A transformer without its output layer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.width: int = self(pad([[1]])).shape[-1]

    def forward(self, tokens: Tensor) -> Tensor:
        return call(self.model, tokens, tokens.shape[1], use_cache=False).last_hidden_state  # (B, T, H)


class LanguageModel(nn.Module):
    use_cache = True

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.body = Body(model.base_model)
        self.temperature = temperature

    def forward(self, tokens: Tensor, length: int, temperature: float | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For the last `length` tokens: their log-probabilities, the distributions, and the states behind them."""
        states: list[Tensor] = []
        read = tokens[:, :-1]
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.extend(inputs)):
            logits = call(self.model, read, read.shape[1], logits_to_keep=length, use_cache=False).logits[:, -length:]
        distributions = (logits / (temperature or self.temperature)).log_softmax(-1)  # (B, R, V)
        responses = tokens[:, -length:]
        logprobs = distributions.gather(2, responses.clamp(min=0)[..., None])[..., 0]
        return logprobs * (responses != PAD), distributions, states[0][:, -length:]

    def predict(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """(B, V) log-probabilities of the next token, and the cache for the call after this one."""
        new = tokens.shape[1] if cache is None else 1
        output = call(self.model, tokens, new, logits_to_keep=1, use_cache=self.use_cache, cache=cache)
        return (output.logits[:, -1] / self.temperature).log_softmax(-1), output.get("cache")


@torch.no_grad()
def is_consistent(model: LanguageModel) -> bool:
    """Some families let padding or later tokens into their state, which would make every figure wrong in silence."""
    truth = model(pad([[1, 5, 2, 7]]), 2)[1][:, 0]  # after the second token
    _, cache = model.predict(pad([[PAD, 1]]))
    sampled, _ = model.predict(pad([[PAD, 1, 5]]), cache)
    tolerance = 0.1 if accelerator().native_amp else 0.005
    return bool((sampled - truth).std() <= tolerance * truth.std())


@torch.no_grad()
def require_steady(body: Body, shortest: int, longest: int) -> None:
    """Some families change their rotary factors at some length. They would sample unlike they train."""
    tokens = pad([[1 + index % 7 for index in range(longest)]])
    truth = body(tokens[:, :shortest])
    tolerance = 0.1 if accelerator().native_amp else 0.005

    def differs(length: int) -> bool:
        return bool((body(tokens[:, :length])[:, :shortest] - truth).std() > tolerance * truth.std())

    if differs(longest):
        switch = bisect.bisect_left(range(longest), True, lo=shortest, key=differs)
        raise UserError(
            f"at {switch} tokens, the model changes how it reads positions. Keep query and response shorter."
        )


def make_trainable(args: Args, model: Any) -> None:
    """All of it, or its top blocks, or adapters on those."""
    if args.trainable_layers:
        depth = model.config.get_text_config().num_hidden_layers
        blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == depth)
        model.requires_grad_(False)
        blocks[-args.trainable_layers :].requires_grad_(True)
    if args.lora_rank:
        from rlhf_tools.features.adapters import add_lora

        add_lora(model, args.lora_rank, args.lora_alpha, args.seed)


def load_language_model(args: Args, name: str) -> LanguageModel:
    with blame(f"cannot use the model {name}", Exception):
        model = load_pretrained(AutoModelForCausalLM, name)
        make_trainable(args, model)
        language_model = LanguageModel(model, args.temperature)
        if not is_consistent(language_model):  # a recurrent model's cache cannot take our mask
            language_model.use_cache = False
            require(is_consistent(language_model), "it reads padding or later tokens, or samples unlike it trains.")
            say(f"The cache of {name} changes its output, so it samples without one, and slowly.")
    return language_model


def usual_length(lengths: list[int]) -> int:
    """The longest, unless that is far above the rest. A pass has room for so many tokens in each of its rows."""
    return min(max(lengths), 2 * statistics.median_high(lengths))


def micro_batches(tokens: Tensor, size: int, among: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's rows and their tokens, grouped by length so that little is padding. Long rows get small groups."""
    rows = torch.arange(len(tokens), device=device()) if among is None else among.sort().values
    rows = rows[accelerator().process_index :: accelerator().num_processes]
    padding, order = (tokens[rows] != PAD).int().argmax(1).sort(stable=True)
    rows = rows[order]
    lengths = (tokens.shape[1] - padding).tolist()  # the longest first
    room = size * usual_length(lengths or [0])
    start = 0
    while start < len(rows):
        count = min(size, max(1, room // lengths[start]))
        group = rows[start : start + count]
        yield group, tokens[group, -lengths[start] :]
        start += count


# --- Sampling ---------------------------------------------------------------------------------------------------------


def draw_queries(seed: int, purpose: str, indices: range, pool: Sequence[Query]) -> list[Query]:
    """From the pool in shuffled epochs, as in the original."""
    epochs = {index // len(pool) for index in indices}
    orders = {epoch: rng(seed, f"{purpose} order", epoch).permutation(len(pool)) for epoch in epochs}
    return [pool[orders[index // len(pool)][index % len(pool)]] for index in indices]


def draw_uniforms(seed: int, purpose: str, episodes: range, length: int) -> Tensor:
    """(B, R, 2) two numbers in (0, 1] for each token. An episode has its own stretch of one long sequence."""
    sequence = np.random.PCG64([seed, *purpose.encode()]).advance(episodes.start * length * 2)
    uniforms = 1 - np.random.Generator(sequence).random((len(episodes), length, 2))
    return torch.tensor(uniforms, dtype=torch.float32, device=device())


def draw(seed: int, purpose: str, episodes: range, pool: Sequence[Query], length: int) -> tuple[list[Query], Tensor]:
    """Each episode's query, and the random numbers that decide its response."""
    return draw_queries(seed, purpose, episodes, pool), draw_uniforms(seed, purpose, episodes, length)


def draw_batch(args: Args, pool: Sequence[Query], update: int, group_size: int = 1) -> tuple[list[Query], Tensor]:
    """The draws of one update. Each `group_size` episodes in a row share a query."""
    groups = math.ceil(args.batch_size / group_size)
    queries = draw_queries(args.seed, "episode", range(update * groups, (update + 1) * groups), pool)
    episodes = range(update * args.batch_size, (update + 1) * args.batch_size)
    uniforms = draw_uniforms(args.seed, "episode", episodes, args.response_length)
    return [queries[row // group_size] for row in range(args.batch_size)], uniforms


def pick(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a group of 256 tokens, then a token in it. In one CDF over all V, rounding would often change the draw."""
    groups = F.pad(probs, (0, -probs.shape[1] % 256)).unflatten(1, (-1, 256))
    cdf = groups.sum(-1).cumsum(-1)
    group = (cdf < uniforms[:, :1] * cdf[:, -1:]).sum(-1)
    cdf = groups.take_along_dim(group[:, None, None], 1)[:, 0].cumsum(-1)
    return 256 * group + (cdf < uniforms[:, 1:] * cdf[:, -1:]).sum(-1)


def decode_step(args: Args, model: LanguageModel, tokens: Tensor, cache: Any, uniforms: Tensor) -> tuple[Tensor, Any]:
    """(B,) the next token of each row, and the cache."""
    logprobs, cache = model.predict(tokens, cache)
    return next_token(sampling_logprobs(args, logprobs), uniforms), cache


@torch.no_grad()
def sample(
    args: Args, codec: Codec, model: LanguageModel, queries: Sequence[Query], uniforms: Tensor, compile: bool = False
) -> Episodes:
    """A response to each query, of as many tokens as `uniforms` has, or with --stop-at-eos up to its end."""
    prompts = pad([[*codec.prefix, *query.tokens, *codec.suffix] for query in queries], left=True)  # (B, P)
    responses = prompts.new_zeros(uniforms.shape[:2])
    step: Callable[..., tuple[Tensor, Any]] = decode_step
    if compile:
        from rlhf_tools.speed.compiling import compiled

        step = compiled(decode_step, prompts.shape[1] + responses.shape[1])
    for rows, tokens in micro_batches(prompts, 8 * args.rows_per_pass):
        cache = None
        for t in range(responses.shape[1]):
            token, cache = step(args, model, tokens, cache, uniforms[rows, t])
            responses[rows, t] = token
            tokens = torch.column_stack([tokens, token])
    responses, _ = truncate(sum_over_processes(responses), codec.eos, 0)
    return Episodes(queries, torch.cat([prompts, responses], 1), responses)


def write_queries(args: Args, codec: Codec, base: LanguageModel) -> list[Query]:
    """The base model's continuations of OPENINGS. They ignore the seed, so that runs share their held-out queries."""
    openings = [Query(codec.encode(text), text) for text in OPENINGS.split("|")]
    writer = copy.copy(base)
    writer.temperature = 0.9  # colder text is mostly repeats
    draws = draw(0, "query", range(min(args.max_queries, WRITTEN_QUERIES)), openings, args.query_length)
    texts = []
    for tokens in sample(args, Codec(codec.tokenizer), writer, *draws).tokens:
        words = codec.response_text(tokens[tokens != PAD].tolist()).split()
        text = codec.decode(codec.encode(" ".join(words))[: args.query_length])
        texts.append(text.rstrip("\ufffd"))  # the cut may fall inside a character
    # They stay in this order. If they were sorted, one that rounding changes would move all the others.
    entries = [Entry("a query that the model has written", text, {}) for text in dict.fromkeys(texts)]
    queries = make_queries(args, codec, entries)
    split(args, entries, queries, {})
    return [query for query in queries if query.tokens]


# --- Scoring ----------------------------------------------------------------------------------------------------------

Scorer = nn.Module | Callable[..., Any]  # a module has RewardModel's forward; a function takes queries and responses
BLANK_LOG_ODDS = -10.0  # a sentiment classifier finds a run of line breaks positive


def blanks(codec: Codec, responses: Tensor) -> Tensor:
    """(B,) which responses are nothing but white space."""
    return torch.tensor([not codec.response_text(row).strip() for row in responses.tolist()], device=device())


def visible(args: Args, codec: Codec, responses: Tensor) -> Tensor:
    """(B, R) with --score-visible-text, only what the saved policy writes. With --stop-at-eos, nothing else is left."""
    if not args.score_visible_text or codec.eos:
        return responses
    has_ended = torch.isin(responses, responses.new_tensor(codec.end_tokens)).cumsum(1) > 0
    has_ended[:, 0] = False  # an empty response is read as its end token
    return responses.masked_fill(has_ended, PAD)


def load_function(spec: str) -> Callable[..., Any]:
    """FILE.py:NAME, with its folder on the path for its siblings."""
    file, _, name = spec.rpartition(":")
    path = Path(file).resolve()
    advice = f"cannot load {spec}. Give FILE.py:NAME, where no other module has the file's name."
    require(path.is_file(), advice)
    sys.path.insert(0, str(path.parent))
    with keeping_torch_as_it_is():
        module = importlib.import_module(path.stem)
    require(hasattr(module, name) and path.samefile(inspect.getfile(module)), advice)
    return getattr(module, name)


@contextmanager
def keeping_torch_as_it_is() -> Iterator[None]:
    """Around a user's code, which may seed torch or change its switches for its own ends."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[device()] if device().type == "cuda" else []))
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        for matmul in torch.backends.cuda.matmul, torch.backends.mkldnn.matmul:  # type: ignore[attr-defined]
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        default_device = torch.get_default_device()
        yield
        if torch.get_default_device() != default_device:
            torch.set_default_device(default_device)


def score_parts(function: Any, queries: Sequence[Query], responses: list[str]) -> tuple[Tensor, Row, Any]:
    """(B,) a function's scores. From one that the package has adapted, also its named parts and its placed rewards."""
    texts = [query.text for query in queries]
    with keeping_torch_as_it_is():
        if getattr(function, "takes_records", False):
            result = function(texts, responses, records=queries)
        else:
            result = function(texts, responses)
    with blame(f"a scorer must return a finite number for each response, not {result!r:.200}", Exception):
        scores = torch.as_tensor(result).float().cpu().reshape(len(responses))
        require(scores.isfinite().all(), "one is not finite.")
    return scores, getattr(function, "parts", {}), getattr(function, "placed", None)


def on_tokens(codec: Codec, responses: Tensor, placed: list[list[tuple[int, float]]]) -> Tensor:
    """(B, R) from each response's (end, reward) pairs. A reward lands on the token with which text[:end] is written."""
    rewards = np.zeros(responses.shape, np.float32)
    for row, tokens in enumerate(responses.tolist()):
        written = [len(codec.response_text(tokens[: index + 1])) for index in range(len(tokens))]
        for end, reward in placed[row]:
            rewards[row, bisect.bisect_left(written, min(end, written[-1]))] += reward
    return torch.tensor(rewards, device=device())


@dataclass
class Classifier:
    """Another project's sequence classifier, as a scorer: the log odds of its second class."""

    model: Any
    tokenizer: Any
    has_sign = True  # 0 parts good from bad

    def __call__(self, queries: list[str], responses: list[str]) -> Tensor:
        texts = [query + response for query, response in zip(queries, responses, strict=True)]
        logits = []
        for start in range(0, len(texts), 32):
            batch = self.tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
            logits += self.model(**batch.to(device())).logits
        log_odds = torch.stack(logits).diff()[:, 0]
        log_odds[[not response.strip() for response in responses]] = BLANK_LOG_ODDS
        return log_odds


def reward_model_in(spec: str) -> str:
    """A run's folder stands for its reward model."""
    return f"{spec}/reward_model" if Path(spec, "reward_model").is_dir() else spec


def our_reward_model(args: Args, model: Any) -> RewardModel:
    """From the classifier as which it was saved. It reads the sampled tokens themselves."""
    make_trainable(args, model.base_model)  # for --critic-from-reward
    ours = RewardModel(Body(model.base_model), rng(0, "overwritten"))
    ours.head.weight = model.score.weight
    ours.bias.data += model.config.score_offset
    return ours


def load_scorer(args: Args, codec: Codec, spec: str, form: str | None, good_class: str | None) -> Scorer:
    """One of our reward models, a sentiment classifier or a function. The package adapts all other kinds."""
    scorer: Any
    if spec in BUILT_IN_JUDGES or ".py:" in spec:
        scorer = BUILT_IN_JUDGES.get(spec) or load_function(spec)
        if not HAS_TOOLS and list(inspect.signature(scorer).parameters) == ["queries", "responses"]:
            return scorer
    else:
        with blame(f"cannot use {spec} as a reward model or classifier", Exception):
            model = load_pretrained(AutoModelForSequenceClassification, reward_model_in(spec))
            tokenizer = load_tokenizer(model)
            left_out = getattr(model.config, "layers_left_out", None)
            require(not left_out, f"it was saved without its further layers, {left_out}.")
        if hasattr(model.config, "trained_for") and codec.tokenizer.vocab.items() <= tokenizer.vocab.items():
            return our_reward_model(args, model)
        scorer = Classifier(model, tokenizer)
        is_sentiment = model.config.id2label == {0: "NEGATIVE", 1: "POSITIVE"}
        is_softmax = model.config.problem_type in (None, "single_label_classification")
        is_asked_for_more = form or good_class or args.chat
        if is_sentiment and is_softmax and not is_asked_for_more:
            return scorer
    from rlhf_tools.features.scorers import adapted

    return adapted(scorer, form, good_class, args.query_prefix, args.query_suffix)


@torch.no_grad()
def score(
    args: Args, codec: Codec, scorer: Scorer, episodes: Episodes, responses: Tensor, role: str = "score"
) -> Tensor:
    """(B,) scores of the bare queries with `responses`, which are the episodes' own, perhaps truncated."""
    if not isinstance(scorer, nn.Module):
        texts = [codec.response_text(response) for response in responses.tolist()]
        scores, parts, placed = on_main(score_parts, scorer, episodes.queries, texts)
        episodes.notes |= {f"{role}/{name}": mean for name, mean in parts.items()}
        if placed and role == "score":
            episodes.placed = on_tokens(codec, responses, placed)
        return scores.to(device())
    queries = pad([query.tokens for query in episodes.queries], left=True)
    tokens = torch.cat([queries, visible(args, codec, responses)], 1)
    scores = torch.zeros(len(tokens), device=device())
    for rows, part in micro_batches(tokens, args.rows_per_pass):
        scores[rows] = scorer(part)
    return sum_over_processes(scores)


def label_rewards(args: Args, model: nn.Module, labels: Sequence[Label]) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's rows and their (B, N) rewards, by micro-batch."""
    count = len(labels[0].responses)
    longest = pad([[*label.query.tokens, *max(label.responses, key=len)] for label in labels], left=True)
    for rows, _ in accumulate(model, micro_batches(longest, math.ceil(args.rows_per_pass / count))):
        group = [labels[row] for row in rows.tolist()]
        queries = pad([label.query.tokens for label in group], left=True)
        responses = pad([response for label in group for response in label.responses])
        yield rows, model(torch.cat([queries.repeat_interleave(count, 0), responses], 1)).view(-1, count)


@torch.no_grad()
def evaluate_reward_model(args: Args, model: Scorer, labels: list[Label]) -> dict[str, float]:
    """The loss, and for comparisons the accuracy, where a tie scores chance."""
    if not labels or not isinstance(model, nn.Module):
        return {}
    rewards = torch.zeros(len(labels), len(labels[0].responses), device=device())
    for rows, part in label_rewards(args, model, labels):
        rewards[rows] = part
    rewards = sum_over_processes(rewards).cpu()
    targets = torch.tensor([label.target for label in labels])
    results = {"loss": label_loss(labels[0].kind, rewards, targets).mean().item()}
    if labels[0].kind == "best":
        tops = rewards == rewards.amax(1, keepdim=True)
        results["accuracy"] = (tops[range(len(tops)), targets.long()] / tops.sum(1)).mean().item()
    if HAS_TOOLS:
        from rlhf_tools.runs.label_statistics import further_statistics

        results |= further_statistics(labels, rewards.numpy())  # intervals, correlations, and what length alone gives
    return results


# --- Optimizer steps --------------------------------------------------------------------------------------------------


def prepare(model: nn.Module, optimizer: Optimizer, lr: float) -> tuple[nn.Module, Optimizer]:
    """accelerator.prepare. `lr` is the flag's rate. A parameter group that names another is annealed in proportion."""
    require(optimizer.defaults["lr"] == lr, "make_adam must give the optimizer its `lr`, or the flag would not count.")
    for group in optimizer.param_groups:
        require(lr or not group["lr"], "a parameter group can name its own rate only if the flag's is above 0.")
        group["lr_ratio"] = group["lr"] / lr if lr else 1.0
    return accelerator().prepare(model, optimizer)


def accumulate(model: nn.Module, batches: Iterable[Item]) -> Iterator[Item]:
    """The processes exchange gradients only in the last micro-batch's backward pass."""
    batches = list(batches)
    require(batches or not torch.is_grad_enabled(), "a step has fewer rows than there are processes.")
    with accelerator().no_sync(model):
        yield from batches[:-1]
    yield from batches[-1:]


def adam_step(optimizer: Optimizer, lr: float, max_grad_norm: float | None = None) -> float:
    """One step of any optimizer, on the gradient of all micro-batches and processes. Returns its norm."""
    weights = []
    for group in optimizer.param_groups:
        require("initial_lr" not in group, "a scheduler has no effect here. Change the `lr` that adam_step is given.")
        group["lr"] = lr * group.get("lr_ratio", 1.0)
        weights += [weight for weight in group["params"] if weight.grad is not None]
    if accelerator().num_processes > 1:
        for weight in weights:  # DDP takes the mean, but each loss is already divided by the whole minibatch's size
            weight.grad *= accelerator().num_processes
    accelerator().unscale_gradients(optimizer)  # with fp16
    norm = nn.utils.get_total_norm([weight.grad for weight in weights])
    if norm.isfinite():
        if max_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, max_grad_norm, norm)
        optimizer.step()
    else:
        require(accelerator().scaler, "the loss or its gradient is not finite. Try a lower rate.")
        accelerator().scaler.update()  # fp16 has overflowed: lower its scale, and take no step
    optimizer.zero_grad()
    return norm.item()


class Totals(list[Row]):
    """Statistics of micro-batches, to be added up."""

    def add(self, terms: dict[str, Tensor]) -> None:
        values = torch.stack([term.detach().reshape(()) for term in terms.values()]).tolist()  # one wait for a GPU
        self.append(dict(zip(terms, values, strict=True)))

    def over_processes(self) -> dict[str, float]:
        shares = gather_object(self)
        return {name: sum(share[name] for share in shares) for name in shares[0]}


def moments(name: str, values: Tensor) -> dict[str, float]:
    return {f"{name}/mean": values.mean().item(), f"{name}/var": values.var(correction=0).item()}


# --- The run's files --------------------------------------------------------------------------------------------------

FORMAT_VERSION = 3
LOGS = ("metrics.jsonl", "reward_metrics.jsonl", "samples.jsonl", "eval_metrics.jsonl")
RUN_FILES = (
    *LOGS,
    *("args.json", "summary.json", "labels.jsonl", "script.py", "curves.png", ".label_page.json"),
    *("checkpoints", "reward_model", "policy", "best_policy", "adapter", "code", "wandb"),
)
DATA_FILE = "prepared_data.jsonl"
SECONDS_BETWEEN_SAVES = 600


def write_checkpoint(path: Path, state: Row) -> None:
    with atomic(path) as partial:
        with partial.open("wb") as file:  # given a path, torch would not say that the disk is full
            torch.save(state, file)
        torch.load(partial, "cpu", weights_only=True, mmap=True)  # now, in case run.kept holds what cannot be loaded
        if path.name == "last.pt" and path.exists():
            path.replace(path.with_stem("previous"))


def checked_bytes(path: Path) -> bytes:
    with blame(str(path), Exception):
        content = path.read_bytes()
        require(not zipfile.ZipFile(io.BytesIO(content)).testzip(), "a checksum is wrong.")  # torch.load ignores them
    return content


def read_checkpoint(path: Path) -> Row:
    """Nothing in the file is run. Its bytes go to the other processes, as tensors would go once for each name."""
    with blame(f"{path} is damaged. Move it away, to go on from the checkpoint before it", Exception):
        return torch.load(io.BytesIO(on_main(checked_bytes, path)), "cpu", weights_only=True)


class Tracker:
    """What --track sends to wandb. If that fails, the run goes on, and its files still get everything."""

    def __init__(self, args: Args, folder: Path) -> None:
        import wandb

        config = {name: public(value) for name, value in read_json(folder / "args.json").items()}
        config["task_id"] = args.task  # openrlbenchmark's name for it
        # wandb's own record of the machine holds the command line, and so any token in a URL.
        quiet = wandb.Settings(console="off", x_disable_meta=True, resume="allow")
        with blame("--track cannot start wandb", Exception):
            self.run = wandb.init(
                project=args.wandb_project, dir=folder.resolve(), id=config["run_id"], config=config, settings=quiet
            )
            self.run.define_metric("*", step_metric="global_step")
        self.folder = folder
        self.has_failed = False

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.has_failed:
                say(f"wandb has failed with {error!r}. The run goes on, and its files have everything.", sys.stderr)
            self.has_failed = True

    def log(self, row: Row) -> None:
        with self.trying():
            self.run.log(row)

    def share(self, files: dict[str, str]) -> None:
        import wandb

        with self.trying():
            code = wandb.Artifact(f"code-{self.run.id}", "code")
            for role, file in files.items():
                code.add_file(file, f"{role}.py")
            self.run.log_artifact(code)

    def finish(self) -> None:
        """A finished run also sends its held-out results and its samples."""
        import wandb

        summary = read_json(self.folder / "summary.json")
        for part in "before", "after", "reward_model":
            if summary.get(part):
                self.log({f"{part}/{name}": value for name, value in summary[part].items()})
        with self.trying():
            samples = read_jsonl(self.folder / "samples.jsonl")
            if summary and samples:
                columns: list[Any] = list(samples[0])
                self.log({"samples": wandb.Table(columns, [[row.get(name) for name in columns] for row in samples])})
        with self.trying():
            self.run.finish(exit_code=0 if summary else 1)


class Run:
    """A run's folder, and the state that its checkpoints hold. Only the main process touches the disk."""

    tracker: Tracker | None = None  # with --track, on the main process
    labels: Labels  # those that the last reward model was trained on
    models: Any  # a policy's Models, once its training has begun
    kept_scorer: str | None = ""  # the digest of the scorer in reward_model/
    has_unsaved_step = False  # whether `state` is that after a step, and no checkpoint has it
    # What a signal does: it stops a paused run at once. A stepping run becomes a stopping one, which ends its step.
    phase: Literal["paused", "stepping", "stopping"] = "paused"

    def __init__(self, args: Args, inputs: "Inputs", undo: ExitStack) -> None:
        self.args = args
        self.inputs = inputs
        self.folder = Path(args.output_dir)
        self.lock = filelock.FileLock(self.folder / ".lock", timeout=0)
        undo.callback(self.lock.release)
        self.state: Row = dict(stages={}, rounds=[{}], kept={}, log_sizes=dict.fromkeys(LOGS, 0), reward_steps=0)
        checkpoint = on_main(self.open)
        if checkpoint:
            say(f"Resuming from {checkpoint}.")
            self.state = read_checkpoint(checkpoint)
        on_main(self.rewind_logs)
        if self.state.get("scaler"):
            accelerator().scaler.load_state_dict(self.state["scaler"])
        self.kept: Row = send_to_device(self.state["kept"], device())
        self.base_memory = {tensor.data_ptr(): tensor for tensor in inputs.base.state_dict().values()}
        self.reward_models: list[RewardModel] = []  # those of this round
        self.saved_at = time.monotonic()

    @property
    def round(self) -> int:
        return len(self.state["rounds"]) - 1  # always 0 with offline labels

    def open(self) -> Path | None:
        """Start the run, unless it has been started. Returns its last checkpoint."""
        folder = self.folder
        with blame(f"cannot use {folder}"):
            self.lock.acquire()
            if not run_to_resume(self.args):
                self.inputs.data.save(folder / DATA_FILE)
                facts = {
                    "format_version": FORMAT_VERSION,
                    "run_id": uuid.uuid4().hex,
                    "digests": self.inputs.digests | {"prepared_data": checksum(folder / DATA_FILE)},
                    "open_settings": [],
                }
                write_json(folder / "args.json", vars(self.args) | facts)
            if not (folder / "script.py").exists():
                with atomic(folder / "script.py") as partial:
                    shutil.copyfile(__file__, partial)
        checkpoints = [folder / "checkpoints/last.pt", folder / "checkpoints/previous.pt"]
        return next((path for path in checkpoints if path.exists()), None)

    def rewind_logs(self) -> None:
        """What follows the checkpoint is computed again. Labels all stay, but for one that is torn."""
        for name in *LOGS, "labels.jsonl":
            path = self.folder / name
            with blame(f"cannot write {path}"):
                path.touch()
                kept = path.read_bytes()[: self.state["log_sizes"].get(name)]
                os.truncate(path, kept.rfind(b"\n") + 1)

    def save(self) -> None:
        """Write a checkpoint, if there is a finished step that none holds."""
        if self.has_unsaved_step and accelerator().is_main_process:
            self.has_unsaved_step = False
            write_checkpoint(self.folder / "checkpoints/last.pt", self.state)
            self.saved_at = time.monotonic()

    def pause(self) -> None:
        """Save, and let a signal stop the run at once, as it must while a person labels."""
        self.save()
        if self.phase == "stepping":
            self.phase = "paused"
        self.stop_if_signalled()

    def start_round(self, **notes: Any) -> None:
        """Forget the reward models that new labels replace."""
        self.state["rounds"].append(notes)
        self.state["stages"] = {"ppo": self.state["stages"]["ppo"]}
        self.reward_models = []
        seed_torch(self.args.seed, self.round)

    def own_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """All that are not the base model's, whether they are frozen at this moment or not."""
        return {name: value for name, value in model.state_dict().items() if value.data_ptr() not in self.base_memory}

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """The weights are about to move. One that was unfrozen after `clone` must first leave the base model's."""
        self.has_unsaved_step = False
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.requires_grad and weight.data_ptr() in self.base_memory:
                    weight.data = weight.data.clone()

    def restore(self, name: str, model: nn.Module, optimizer: Any) -> Row:
        """Bring a model and its optimizer to where their stage stood. Returns the dict that checkpoints hold of it."""
        optimizer.optimizer.register_step_pre_hook(self.before_step)
        stage = self.state["stages"].setdefault(name, {"step": 0, "weights": {}})
        weights = read_checkpoint(self.folder / stage["file"]) if "file" in stage else stage["weights"]
        tensors = model.state_dict(keep_vars=True)
        with blame("the checkpoint does not fit this script"):
            for key, saved in weights.items():
                tensors[key].data = saved.to(device())
            if stage.get("optimizer"):
                optimizer.load_state_dict(stage["optimizer"])
        return stage

    def start_step(self, stage: Row) -> None:
        if self.phase == "paused":
            self.phase = "stepping"
        seed_torch(self.args.seed, self.round, stage["step"])

    def end_step(self, stage: Row, model: nn.Module, optimizer: Optimizer) -> None:
        """Count a step as done. Save if that is due, and stop if a signal has asked for it."""
        stage.update(step=stage["step"] + 1, weights=self.own_weights(model), optimizer=optimizer.state_dict())
        self.state["kept"] = copy.deepcopy(self.kept)
        if accelerator().scaler:
            self.state["scaler"] = accelerator().scaler.state_dict()
        self.has_unsaved_step = True
        if accelerator().is_main_process:
            self.state["log_sizes"] = {name: os.path.getsize(self.folder / name) for name in LOGS}
        is_overdue = time.monotonic() > self.saved_at + SECONDS_BETWEEN_SAVES
        is_due = self.args.save_interval and stage["step"] % self.args.save_interval == 0
        if is_due or is_overdue:
            self.save()
        self.stop_if_signalled()

    def finish_reward_stage(self, stage: Row, model: nn.Module, optimizer: Optimizer, results: Row) -> None:
        """Its weights are written once, to a file that later checkpoints only name."""
        file = f"checkpoints/reward{len(self.reward_models)}-{self.round % 2}.pt"  # previous.pt may name the other
        on_main(write_checkpoint, self.folder / file, self.own_weights(model))
        stage.update(file=file, results=results, weights={}, optimizer=None)
        optimizer.state.clear()  # accelerate would keep Adam's moments
        self.has_unsaved_step = True
        self.pause()

    def stop_if_signalled(self) -> None:
        if any(gather_object([self.phase == "stopping"])):
            raise KeyboardInterrupt

    def interrupt(self, *_: Any) -> None:
        """Ctrl-C or SIGTERM: finish the step, save and exit. A second Ctrl-C does not wait for the step."""
        was_paused = self.phase == "paused"
        self.phase = "stopping"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        say(f"\nStopping. To go on, run with --output-dir {self.folder} --resume", sys.stderr)
        self.save()  # the step before this one, because a launcher may not wait
        if was_paused:
            raise KeyboardInterrupt

    def log_reward_step(self, loss: float, lr: float) -> None:
        row = {"train_reward/minibatch/loss": loss, "train_reward/minibatch/error": loss, "train_reward/lr": lr}
        self.log("reward_metrics.jsonl", row | {"global_step": self.state["reward_steps"]})
        self.state["reward_steps"] += 1

    def append(self, name: str, *rows: Row) -> None:
        with blame(f"cannot write {name}"), (self.folder / name).open("a") as file:
            file.writelines(json.dumps(row, default=float) + "\n" for row in rows)

    def log(self, name: str, row: Row) -> None:
        on_main(self.append, name, row)
        if self.tracker:
            self.tracker.log(row)


def merged(args: Args, model: Any, path: Path) -> Any:
    """A plain model to save as `path`, with any adapters added to its weights. A policy's also go to adapter/."""
    if not args.lora_rank and not hasattr(model, "peft_config"):
        return model
    from rlhf_tools.features.adapters import merge

    return merge(clone(model), path)


def save_reward_model(args: Args, codec: Codec, model: RewardModel, path: Path) -> None:
    """As a plain transformers classifier, whose tokenizer gives the tokens that the run's own model read."""
    tokenizer = copy.deepcopy(codec.tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})  # a classifier reads the last token before padding
    tokenizer.padding_side = "right"
    tokenizer.add_bos_token = False
    tokenizer.add_eos_token = args.stop_at_eos and not args.chat
    tokenizer.chat_template = codec.chat.for_scoring(codec.decode(codec.eos[:1])) if codec.chat else None

    body = clone(merged(args, model.body.model, path))
    seed_torch(args.seed)  # for the pad token's embedding, which is never read
    body.resize_token_embeddings(max(len(tokenizer), len(body.get_input_embeddings().weight)), mean_resizing=False)
    body.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    body.config.update({"num_labels": 1, "problem_type": "regression", "architectures": None})
    body.config.trained_for = {name: getattr(args, name) for name in TRAINED_FOR.split()}
    body.config.score_offset = (model.gain * model.head.bias + model.bias).item()  # a classifier's head has no bias
    weights = body.state_dict(prefix=f"{body.base_model_prefix}.") | {"score.weight": model.gain * model.head.weight}
    layers = {name.partition(".")[0] for name in model.state_dict()}
    body.config.layers_left_out = sorted(layers - {"body", "head", "gain", "bias"})
    if body.config.layers_left_out:
        say("A saved reward model has room for one head only, so --reward will refuse it. checkpoints/ has it whole.")
    with atomic(path) as partial:
        body.config.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        save_file(weights, partial / "model.safetensors", {"format": "pt"})


def save_policy(args: Args, codec: Codec, policy: LanguageModel, path: Path) -> None:
    """So that generate() samples as training did."""
    model = merged(args, policy.model, path)
    model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        temperature=args.temperature,
        top_k=0,
        max_new_tokens=args.response_length,
        eos_token_id=sorted(set(codec.end_tokens)) or None,
    )
    with atomic(path) as partial:
        model.save_pretrained(partial)
        codec.tokenizer.save_pretrained(partial)


# --- Inputs, and labels of samples ------------------------------------------------------------------------------------

STAGE = "policy"
TRAINED_FOR = (
    "query_length response_length truncate_text truncate_after stop_at_eos chat enable_thinking score_visible_text"
)


@dataclass
class Inputs:
    codec: Codec
    base: LanguageModel  # never trained
    data: Data
    queries: list[Query]  # to train on
    held_out: list[Query]
    digests: Row  # of what the data and the models hold
    labels: Labels | None = None  # this and the rest are those of the flags with their names
    judge: Scorer | None = None
    labeler: Callable[..., Any] | str | None = None
    reward: Scorer | None = None
    reference: LanguageModel | None = None


def digest_of(model: nn.Module, with_adapters: bool = True) -> str:
    """Of every byte of its weights, in their order."""
    found = xxhash.xxh3_64()
    for name, weight in model.named_parameters():
        if with_adapters or "lora_" not in name:
            found.update(weight.detach().flatten().view(torch.uint8).cpu().numpy().data)
    return found.hexdigest()


def scorer_digests(**scorers: Any) -> Row:
    """Of those that have weights. A function may be mended before a resume, but weights must stay as they were."""
    models = {role: getattr(scorer, "model", scorer) for role, scorer in scorers.items()}
    return {
        role: digest_of(model, with_adapters=False) for role, model in models.items() if isinstance(model, nn.Module)
    }


def load_base_and_data(args: Args) -> Inputs:
    """The data is what a stopped run has kept, or else what the sources give."""
    base = load_language_model(args, args.base_model)
    codec = load_codec(args, base.model)
    frame = len(codec.prefix) + len(codec.suffix)
    context = getattr(base.model.config.get_text_config(), "max_position_embeddings", 1_000_000) - frame
    record = on_main(run_to_resume, args)
    if record:
        data = on_main(load_data, Path(args.output_dir, DATA_FILE), record["digests"].get("prepared_data"))
    else:
        settled, data = on_main(read_data, args, codec, context)
        for each in fields(args):  # the other processes have not seen the data
            setattr(args, each.name, getattr(settled, each.name))
    find_marks(args, codec)
    require(args.query_length + args.response_length <= context, "the lengths exceed what the model can read.")
    require(not codec.truncate or args.truncate_after < args.response_length, "--truncate-after exceeds the response.")
    data.queries = data.queries or write_queries(args, codec, base)

    labelled = [tokens for label in data.labels for tokens in (label.query.tokens, *label.responses)]
    highest = max(max(tokens, default=0) for tokens in labelled + [query.tokens for query in data.queries])
    is_known = highest < len(base.model.get_input_embeddings().weight)
    require(is_known, f"the data has the token id {highest}, which the model lacks. Ids must be GPT-2's; or give text.")
    lengths = [frame + len(query.tokens) for query in data.queries]
    if getattr(base.model.config.get_text_config(), "rope_parameters", None):
        require_steady(base.body, max(2, min(lengths)), max(lengths) + args.response_length)

    trained = [query for query in data.queries if not query.held_out]
    held_out = [query for query in data.queries if query.held_out]
    require(trained, "no query is left to train on.")
    say(f"Queries: {len(trained)} to train on, {len(held_out)} held out.")
    on_both_sides = {query.text for query in held_out} & {query.text for query in trained}
    if on_both_sides:
        say(f"Queries on both sides: {len(on_both_sides)}. For those, the evaluation only takes fresh samples.")
    cut = sum(query.is_cut for query in data.queries)
    if cut and args.queries and not codec.start:
        say(f"{cut} of {len(data.queries)} queries are cut to --query-length.")
    inputs = Inputs(codec, base, data, trained, held_out, data.notes | {"base_model": digest_of(base)})
    if args.labels:
        inputs.labels = sorted_labels(args, data.labels, data.notes["labels_read"])
    return inputs


def load_inputs(args: Args) -> Inputs:
    """The data, and the models that the flags name."""
    inputs = load_base_and_data(args)
    codec = inputs.codec
    if args.judge:
        inputs.judge = load_scorer(args, codec, args.judge, args.judge_format, args.judge_class)
    if args.labeler:
        inputs.labeler = args.labeler if args.labeler == "browser" else load_function(args.labeler)
    if args.reward:
        inputs.reward = load_scorer(args, codec, args.reward, args.reward_format, args.reward_class)
    if args.reference_model:
        inputs.reference = load_language_model(args, args.reference_model)
        vocabulary = load_tokenizer(inputs.reference.model).vocab
        require(vocabulary == codec.tokenizer.vocab, "--reference-model has another vocabulary.")
    inputs.digests |= scorer_digests(judge=inputs.judge, reward=inputs.reward, reference=inputs.reference)
    return inputs


def question(codec: Codec, query: Query, responses: Tensor) -> Row:
    """A row of labels.jsonl, as yet without its answer."""
    tokens = [response[response != PAD].tolist() for response in responses]
    row: Row = {f"sample{index}": codec.response_text(response) for index, response in enumerate(tokens)}
    side = "held_out" if query.held_out else "train"
    return {"query": query.messages or query.text, **row, "split": side, "sampled_tokens": tokens}


def collected_labels(args: Args, codec: Codec, rows: list[Row]) -> Labels:
    """From rows of a run's labels.jsonl."""
    entries = [check_row(args, row, labelled=True) for row in rows]
    labels = make_labels(args, codec, entries, [response_tokens(args, codec, entry) for entry in entries])
    return sorted_labels(args, [label for label in labels if says_something(label)], len(rows))


def collect_labels(args: Args, inputs: Inputs, run: Run, model: LanguageModel, wanted: range) -> Labels:
    """The `wanted` rows of labels.jsonl. Those that it lacks are made now, each the best of four samples of `model`."""
    codec = inputs.codec
    path = run.folder / "labels.jsonl"
    missing = range(len(on_main(read_jsonl, path)), wanted.stop)
    run.pause()
    if missing:
        pool = inputs.queries + inputs.held_out
        queries, uniforms = draw(args.seed, "label", missing, pool, 4 * args.response_length)
        if missing.start == 0 and inputs.held_out:
            queries[0] = inputs.held_out[0]  # so that even a few labels leave one to evaluate on
        fourfold = [query for query in queries for _ in range(4)]
        episodes = sample(args, codec, model, fourfold, uniforms.view(len(fourfold), -1, 2))
        responses, _ = truncate(visible(args, codec, episodes.responses), codec.truncate, args.truncate_after)
        rows = [question(codec, *pair) for pair in zip(queries, responses.split(4), strict=True)]
        if inputs.judge and not inputs.labeler:
            say("These are mock labels, from the judge in place of people.")
            all_scores = score(args, codec, inputs.judge, episodes, responses).view(-1, 4).tolist()
            for row, scores in zip(rows, all_scores, strict=True):
                best = scores.index(max(scores)) if len(set(scores)) > 1 else None
                row.update(best=best, judge_scores=scores, labeler=f"mock: {args.judge}")
            on_main(run.append, "labels.jsonl", *rows)
        else:
            from rlhf_tools.features.labelling import ask

            ask(inputs.labeler, rows, queries, run.folder)
    rows = on_main(read_jsonl, path)[wanted.start : wanted.stop]
    return collected_labels(args, codec, rows)


# --- Bookkeeping ------------------------------------------------------------------------------------------------------


def base_samples(args: Args, inputs: Inputs, purpose: str) -> Episodes:
    draws = draw(args.seed, purpose, range(args.normalize_samples), inputs.queries, args.response_length)
    return sample(args, inputs.codec, inputs.base, *draws)


def keep_scorer(args: Args, inputs: Inputs, run: Run, scorer: Scorer, results: Row | None = None) -> None:
    """Make reward_model/ and the held-out figures those of `scorer`. Of an ensemble, the members are saved."""
    version = digest_of(scorer) if isinstance(scorer, nn.Module) else None
    if not run.reward_models or version == run.kept_scorer:
        return
    run.kept_scorer = version
    results = results or evaluate_reward_model(args, scorer, run.labels.held_out)
    run.state["rounds"][-1].update(labels=run.labels.counts(), reward_model=results)
    say(f"Reward model on held-out labels: {one_line(results)}.")
    if HAS_TOOLS:
        from rlhf_tools.runs.findings import at_chance

        if finding := at_chance(run.state["rounds"][-1]):
            say(finding)
    path = run.folder / "reward_model"
    if isinstance(scorer, RewardModel):
        on_main(save_reward_model, args, inputs.codec, scorer, path)
    else:
        on_main(shutil.rmtree, path)
        for number, member in enumerate(run.reward_models, 1):
            on_main(save_reward_model, args, inputs.codec, member, path / f"member{number}")


def reward_summary(run: Run) -> Row:
    return {"rounds": run.state["rounds"], **run.state["rounds"][-1]}


def loops(response: list[int]) -> bool:
    """Whether over a quarter of its triples of tokens repeat an earlier one."""
    triples = [triple for triple in zip(response, response[1:], response[2:], strict=False) if PAD not in triple]
    return len(set(triples)) < 0.75 * len(triples)


def describe(codec: Codec, rollout: Rollout, judge: Scorer | None = None) -> dict[str, float]:
    """What the policy wrote and how it scored."""
    responses = rollout.truncated.tolist()
    bigrams = [pair for response in responses for pair in pairwise(response) if PAD not in pair]
    each = {
        "score": rollout.scores,
        "kl": rollout.kl,
        "entropy": -rollout.logprobs.sum(1),
        "penalty_rate": rollout.penalized,
        "blank_rate": blanks(codec, rollout.truncated),
        "loop_rate": torch.tensor([loops(response) for response in responses]),
    }
    if codec.eos:
        each["response_length"] = rollout.episodes.mask.sum(1)
        each["ended"] = ~truncate(rollout.episodes.responses, codec.eos, 0)[1]
    if rollout.judge_scores is not None:
        each["judge"] = rollout.judge_scores
    if getattr(judge, "has_sign", False):
        each["judge_positive"] = each["judge"] > 0
    means = {name: values.float().mean().item() for name, values in each.items()}
    return means | {"distinct_bigrams": len(set(bigrams)) / max(len(bigrams), 1)} | rollout.episodes.notes


def update_metrics(args: Args, rollout: Rollout, results: Row, steps: list[Row], update: int) -> Row:
    """Under the original's names."""
    row = {f"objective/{name}": value for name, value in results.items()}
    for name in dict.fromkeys(chain(*steps)):
        values = [step[name] for step in steps if name in step]
        finite = [value for value in values if math.isfinite(value)]  # a step that fp16 has skipped has no norm
        if finite:
            row[f"ppo/{name}"] = statistics.fmean(finite)
    if "ppo/val/error" in row:
        row["ppo/val/var_explained"] = 1 - row["ppo/val/error"] / (row.get("ppo/returns/var") or 1e-8)
    done = update + 1
    return row | {
        "global_step": update,
        "objective/kl_coef": rollout.kl_coef,
        "objective/score_total": rollout.rewards.sum(1).mean().item(),
        "elapsed/updates": done,
        "elapsed/episodes": done * args.batch_size,
        "elapsed/steps/serial": done * args.response_length,
        "elapsed/steps/total": done * rollout.logprobs.numel(),
    }


def timings(rollout: Rollout, began: float, started: float) -> Row:
    """Seconds since PPO began, saving included, and this update's by phase."""
    now = clock()
    return {
        "elapsed/time": now - began,
        "elapsed/fps": rollout.logprobs.numel() / (now - started),
        "elapsed/time_sampling": rollout.episodes.made_at - started,
        "elapsed/time_scoring": rollout.made_at - rollout.episodes.made_at,
        "elapsed/time_training": now - rollout.made_at,
        "elapsed/peak_gpu_gib": torch.cuda.max_memory_allocated() / 2**30,
    }


def log_samples(run: Run, codec: Codec, rollout: Rollout, stage: str, update: int) -> None:
    """Save some episodes, and show three."""
    rows = []
    for index, query in enumerate(rollout.episodes.queries[:32]):
        response = codec.response_text(rollout.truncated[index].tolist())
        row = {"stage": stage, "global_step": update, "query": query.text, "response": response}
        rows.append(row | {"score": rollout.scores[index].item(), "kl": rollout.kl[index].item()})
        if index < 3:
            say(f"  {query.text[-60:]!r} -> {response!r}")
    on_main(run.append, "samples.jsonl", *rows)


def restore_base(args: Args, inputs: Inputs) -> None:
    """A copy of this script may move its reference, which is the base model. An evaluation needs it as it was."""
    if digest_of(inputs.base) != inputs.digests["base_model"]:
        inputs.base = load_language_model(args, args.base_model)


@torch.no_grad()
def held_out_results(args: Args, inputs: Inputs, models: Models) -> tuple[Rollout, Row]:
    """Always with the same queries and random draws, and with the KL from the model that the run started with."""
    uniforms = draw_uniforms(args.seed, "evaluation", range(args.eval_episodes), args.response_length)
    queries = list(islice(cycle(inputs.held_out), args.eval_episodes))  # their order is random
    rollout = replace(models, reference=inputs.base).respond(args, inputs.codec, queries, uniforms)
    results = describe(inputs.codec, rollout, inputs.judge)
    results["score_deviation"] = rollout.scores.std(correction=0).item()  # reports relate the two scales by these
    if rollout.judge_scores is not None:
        results["judge_deviation"] = rollout.judge_scores.std(correction=0).item()
    if inputs.reward:  # reports go by this, which no edit to the training's reward can move
        scores = score(args, inputs.codec, inputs.reward, rollout.episodes, rollout.truncated)
        results["raw_score"] = scores.mean().item()
    return rollout, results


@dataclass
class PolicyTraining:
    """Resumes a policy's loop, and has what that loop calls to evaluate, log and checkpoint."""

    args: Args
    inputs: Inputs
    run: Run
    models: Models
    optimizer: Optimizer

    def __post_init__(self) -> None:
        self.run.models = self.models
        if self.args.compile:
            from rlhf_tools.speed.compiling import compile_blocks

            compile_blocks(self.models.policy, self.models.critic, self.models.reference, self.models.scorer)
        self.trained = accelerator().unwrap_model(self.models.learner)
        self.stage = self.run.restore("ppo", self.trained, self.optimizer)
        self.kl_coef: float = self.stage.get("kl_coef", self.args.kl_coef)
        self.began = time.perf_counter() - self.stage.get("elapsed", 0)

    def remaining(self) -> Iterator[int]:
        for update in progress(range(self.stage["step"], self.args.updates), "Updates"):
            if not self.stage.get("reached_target"):
                yield update
        self.run.pause()
        if self.args.eval_interval:
            self.evaluate()

    def evaluate(self) -> None:
        """Log held-out results, and keep the policy if they are the best so far."""
        from rlhf_tools.features.best_policy import evaluate_and_keep_best

        restore_base(self.args, self.inputs)

        def measure() -> tuple[Rollout, Row]:
            return held_out_results(self.args, self.inputs, self.models)

        def save(path: Path) -> None:
            save_policy(self.args, self.inputs.codec, self.models.policy, path)

        if self.inputs.held_out:
            evaluate_and_keep_best(self.run.folder, self.stage["step"], measure, save, self.run.tracker)

    def start_update(self) -> None:
        self.run.start_step(self.stage)
        self.started = clock()

    def log(self, rollout: Rollout, steps: list[Row], metrics: Row | None = None) -> None:
        """`steps` are averaged and logged under ppo/, and `metrics` as they are."""
        args = self.args
        update = self.stage["step"]
        results = describe(self.inputs.codec, rollout, self.inputs.judge)
        row = update_metrics(args, rollout, results, steps, update) | timings(rollout, self.began, self.started)
        self.run.log("metrics.jsonl", row | (metrics or {}))
        if update % args.sample_interval == 0:
            say(f"Update {update}: {one_line(results)}")
            log_samples(self.run, self.inputs.codec, rollout, "train", update)
            if row.get("ppo/grad_norm") == 0:
                say("There is no signal: the scores that are compared are all equal, so the policy stays as it is.")
        reached_target = args.target_score is not None and results["score"] >= args.target_score
        self.stage.update(reached_target=reached_target, elapsed=row["elapsed/time"])

    def checkpoint(self) -> None:
        """Count the update as done. It is saved when that is due, and at any stop."""
        self.stage["kl_coef"] = float(self.kl_coef)
        self.run.end_step(self.stage, self.trained, self.optimizer)


def save_and_evaluate(args: Args, inputs: Inputs, run: Run, models: Models) -> Row:
    """In that order, so that a failing judge does not cost the model. Returns the summary."""
    on_main(save_policy, args, inputs.codec, models.policy, run.folder / "policy")
    summary = reward_summary(run)
    restore_base(args, inputs)
    if inputs.held_out:
        for stage, policy in ("before", inputs.base), ("after", models.policy):
            rollout, summary[stage] = held_out_results(args, inputs, replace(models, policy=policy))
            say(f"\nHeld out, {stage} training: {one_line(summary[stage])}")
            log_samples(run, inputs.codec, rollout, stage, run.state["stages"]["ppo"]["step"])
    return summary


# --- The command line -------------------------------------------------------------------------------------------------

FREE_ON_RESUME = (  # these settings change no result
    "output_dir resume save_interval micro_batch_size threads compile dry_run track wandb_project exp_name "
    "encoding eval_interval share_code preset open_settings"
)


def validated(settings: type[Args], values: Row) -> Args:
    """Settings from `values`, each checked against its field's type, and converted to it."""
    try:
        return TypeAdapter(settings).validate_python(values)
    except ValidationError as error:
        raise UserError("--{loc[0]} {input}: {msg}.".format(**error.errors()[0]).replace("_", "-")) from None


def settle_args(args: Args) -> None:
    """Let the open settings follow the explicit ones, and check the flags against each other."""
    if args.labels or args.labeler or args.reward:
        choose(args, "as you bring your own preferences", judge=None)
    if args.judge or args.labeler or args.reward:
        choose(args, "as you bring your own preferences", labels=None)
    trained_for = read_json(Path(reward_model_in(args.reward or "-"), "config.json")).get("trained_for", {})
    if "queries" not in args.open_settings:
        trained_for.pop("query_length", None)
    choose(args, "as --reward was trained", **trained_for)
    if args.chat:
        choose(args, "as a chat model ends its turn", stop_at_eos=True)
    if args.lora_rank:
        choose(args, "as adapters are cheap", trainable_layers=None)

    needs_tools = args.compile or args.eval_interval or args.labeler
    require(HAS_TOOLS or not needs_tools, f"--compile, --eval-interval and --labeler need rlhf_tools. {INSTALL}")
    is_offline = args.labels or args.reward
    require(is_offline or args.labeler or args.judge, "there is nothing to learn from. Give --labels or --judge.")
    require(not (is_offline and (args.labeler or args.initial_labels)), "--labels and --reward rule out new labels.")
    require(not args.kl_target or args.batch_size < 5 * args.kl_horizon, "--kl-horizon must exceed --batch-size / 5.")
    require((args.initial_labels or 0) < args.num_labels, "--num-labels must exceed --initial-labels.")


def run_to_resume(args: Args) -> Row:
    """The args.json of the run in --output-dir, if there is one. A new run overwrites nothing."""
    folder = Path(args.output_dir)
    record = read_json(folder / "args.json")
    if "format_version" in record:
        require(args.resume, f"{folder} holds a run. Pass --resume, or another --output-dir.")
        return record
    was_begun = (folder / ".lock").exists()  # a start that was killed leaves only this and the data
    names = RUN_FILES if was_begun else (*RUN_FILES, DATA_FILE)
    taken = [name for name in names if os.path.lexists(folder / name)]
    require(not taken, f"{folder} holds {', '.join(taken)}, which a run would overwrite. Give another --output-dir.")
    return {}


def require_same(now: Row, before: Row, alternative: Row) -> None:
    """Each value must be what a stopped run had, or its `alternative` spelling."""
    changed = {}
    for name in now:
        if name in before and now[name] not in (before[name], alternative.get(name, before[name])):
            changed[name] = public(before[name])
    require(not changed, f"cannot resume, because the run had other values of these: {changed}.")


def given_flags(settings: type[Args], argv: list[str]) -> set[str]:
    """The names of the settings that a command line gives. tyro cannot tell one that is given its default."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for each in fields(settings):
        parser.add_argument(f"--{each.name.replace('_', '-')}", f"--no-{each.name.replace('_', '-')}", nargs="*")
    given, _ = parser.parse_known_args([word.replace("_", "-") for word in argv])
    return set(vars(given))


def new_args(argv: list[str], settings: type[Args], task: str, preset: str) -> Args:
    """The preset's settings, with the command line's on top."""
    if preset == "auto":
        preset = "paper" if device().type == "cuda" else "small"
    own = set() if settings is Args else set(inspect.get_annotations(settings))  # these defaults beat the preset's
    defaults = {name: value for name, value in preset_settings(task, preset).items() if name not in own}
    parsed = tyro.cli(settings, args=argv, default=validated(settings, defaults))
    args = validated(settings, vars(parsed) | {"preset": preset})
    args.open_settings = frozenset(vars(args)) - given_flags(settings, argv) - own - {"task"}
    return args


def resumed_args(argv: list[str], settings: type[Args], record: Row) -> Args:
    """A stopped run's settings. The command line may change only those that change no result."""
    recorded = validated(settings, record | record.get("paths", {}))  # its paths hold in any working folder
    parsed = tyro.cli(settings, args=argv, default=recorded)
    args = validated(settings, vars(parsed) | {"preset": recorded.preset})
    binding = {name: value for name, value in vars(args).items() if name not in FREE_ON_RESUME.split()}
    require_same(binding, vars(recorded), record)
    return args


def parse_args(argv: list[str], settings: type[Args] = Args) -> Args:
    """A first look finds the preset or the run to resume, which then gives the defaults."""
    first = tyro.cli(settings, args=[word for word in argv if word not in ("-h", "--help")])
    if not first.output_dir:
        require(not first.resume, "--resume needs the run's folder, as --output-dir.")
        first.output_dir = on_main(str, f"runs/{first.task}-{datetime.now():%Y%m%d-%H%M%S-%f}")
    record = on_main(run_to_resume, first)
    args = resumed_args(argv, settings, record) if record else new_args(argv, settings, first.task, first.preset)
    args.output_dir = first.output_dir
    say(f"Preset {args.preset}, task {args.task}, seed {args.seed}, base model {args.base_model}.")
    settle_args(args)
    return args


def check_launch() -> None:
    """Refuse versions and launchers that would give other results, or take days, in silence."""
    require(sys.version_info >= (3, 11), "this needs Python 3.11 or later.")
    is_recent = Version(transformers.__version__) >= Version("5.27")  # older ones ignore the decode cache
    require(is_recent, f"transformers is {transformers.__version__}. Run: pip install 'transformers>=5.27'")
    for name in "FSDP", "DeepSpeed", "Megatron_LM", "parallelism_config":
        is_on = parse_flag_from_env(f"ACCELERATE_USE_{name.upper()}")
        require(not is_on, f"{name} is not supported. For a large model, use --lora-rank.")
    steps = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    require(steps == "1", "--gradient_accumulation_steps does not apply: batches are global. Set --micro-batch-size.")
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no")
    require(backend.lower() == "no", "--dynamo_backend is not supported, because the shapes change. Pass --compile.")
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    require(precision in ("no", "bf16", "fp16"), f"--mixed_precision must be bf16, fp16 or no, not {precision}.")


def threads_for_a_lone_script() -> int:
    """A launcher sets OMP_NUM_THREADS=1 unasked, which would leave all cores but one idle."""
    with suppress(psutil.Error, AttributeError):
        parent: Any = psutil.Process().parent()
        command = " ".join(parent.cmdline())
        is_launcher = re.search(r"accelerate\S*.launch|torchrun|torch.distributed.run", command)
        if is_launcher and "OMP_NUM_THREADS" not in parent.environ() and "num_cpu_threads" not in command:
            cores = psutil.cpu_count(logical=False) or 1
            if hasattr(os, "sched_getaffinity"):
                cores = min(cores, len(os.sched_getaffinity(0)))
            return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return torch.get_num_threads()


def set_up_process(args: Args) -> None:
    is_joined = int(os.environ.get("WORLD_SIZE", 1)) == accelerator().num_processes
    require(is_joined, "several processes were started but did not join one group. On CPUs, set ACCELERATE_USE_CPU=1.")
    if accelerator().distributed_type == "MULTI_CPU":  # gloo's threads can abort an exit that leaves their group open
        atexit.register(accelerator().state.destroy_process_group)
    is_usable = torch.cuda.is_available() or not torch.cuda.device_count()
    require(is_usable, "torch cannot use this machine's GPU. Update its driver, or set CUDA_VISIBLE_DEVICES=''.")
    if not HAS_TOOLS:
        say(f"The optional package rlhf_tools makes this faster, and adds plots and advice. {INSTALL}")
        torch.set_num_threads(threads_for_a_lone_script())
    if args.threads:
        torch.set_num_threads(args.threads)
    if torch.backends.cuda.matmul.fp32_precision == "none":  # the user has not chosen
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes a second to plan each new length
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def log_in_to_wandb() -> None:
    """Before the data is read, which can take minutes."""
    import wandb

    if os.environ.get("WANDB_MODE", "online") == "online":
        with blame("--track needs `wandb login`, or WANDB_MODE=offline", wandb.Error):
            wandb.login(verify=True)


def code_files(args: Args, algorithm: Callable[..., Row]) -> dict[str, str]:
    """The files that make up the experiment, by their role."""
    files = {"script": __file__}
    if inspect.getfile(algorithm) != __file__:
        files["algorithm"] = inspect.getfile(algorithm)
    for role in "reward", "judge", "labeler":
        spec = getattr(args, role, None) or ""
        if ".py:" in spec:
            files[role] = spec.rpartition(":")[0]
    return files


def show_examples(args: Args, inputs: Inputs) -> None:
    """For --dry-run: the data as the models will read it, and the settings."""
    codec = inputs.codec
    for side, queries in ("Trained on", inputs.queries), ("Held out", inputs.held_out):
        for query in queries[:3]:
            say(f"{side}: {codec.decode([*codec.prefix, *query.tokens, *codec.suffix])!r}")
    if inputs.labels:
        for side, labels in ("trained on", inputs.labels.trained), ("held out", inputs.labels.held_out):
            for label in labels[:2]:
                texts = [codec.decode([*label.query.tokens, *response]) for response in label.responses]
                say(f"Label, {side}: {texts}, {label.kind} {label.target:g}")
    say(pprint.pformat({name: public(value) for name, value in vars(args).items() if name != "open_settings"}))


def for_migration() -> Any:
    """What the package needs of this script, to read a run of an earlier release."""
    from rlhf_tools.runs.migration.migrate import Script

    return Script(
        FORMAT_VERSION=FORMAT_VERSION,
        STAGE=STAGE,
        OPENINGS=OPENINGS,
        WRITTEN_QUERIES=WRITTEN_QUERIES,
        Query=Query,
        on_main=on_main,
        clean_text=clean_text,
        fit_query=fit_query,
        load_language_model=load_language_model,
        load_codec=load_codec,
        load_inputs=load_inputs,
        sample=sample,
    )


def rehearsed(args: Args, inputs: Inputs) -> int:
    """With the package, what would fail at the end of a run fails now. Returns a default for --micro-batch-size."""
    if not HAS_TOOLS:
        usual = copy.copy(args)
        usual.query_length = usual_length([len(query.tokens) for query in inputs.data.queries])
        return usual.rows_per_pass
    from rlhf_tools.runs.rehearsal import rehearse

    def save(path: Path) -> None:
        save_reward_model(args, inputs.codec, RewardModel(inputs.base.body, rng(0, "rehearsal")), path)

    return rehearse(inputs, save, args.response_length, args.dry_run)


def start_run(args: Args, inputs: Inputs, algorithm: Callable[..., Row], undo: ExitStack) -> Run:
    """Open the run's folder. `undo` gets what must happen however the run ends."""
    run = Run(args, inputs, undo)

    def start_tracking() -> None:
        run.tracker = Tracker(args, run.folder)
        undo.callback(run.tracker.finish)
        if args.share_code:
            run.tracker.share(code_files(args, algorithm))

    if args.track:
        on_main(start_tracking)
    if HAS_TOOLS:
        from rlhf_tools.runs.records import recorded

        wandb_run = run.tracker.run if run.tracker else None
        undo.enter_context(recorded(run.folder, inputs, __file__, algorithm, wandb_run))  # code, curves and findings
    undo.callback(run.save)  # so that no exception loses a finished step
    with suppress(ValueError):  # only the main thread gets signals
        for number in signal.SIGINT, signal.SIGTERM:
            handler_before = signal.signal(number, run.interrupt)
            undo.callback(signal.signal, number, handler_before)
    return run


def train(args: Args, algorithm: Callable[..., Row], undo: ExitStack) -> Row | None:
    """Load the inputs, and run `algorithm` in the run's folder. Returns the summary."""
    folder = Path(args.output_dir)
    record = on_main(run_to_resume, args)
    summary = on_main(read_json, folder / "summary.json")
    if summary:
        say("This run has already finished.")
        if HAS_TOOLS:
            from rlhf_tools.runs.plots import plot_if_missing

            on_main(plot_if_missing, folder)
        return summary
    if args.track and not args.dry_run:
        on_main(log_in_to_wandb)
    if record and record["format_version"] != FORMAT_VERSION:
        from rlhf_tools.runs.migration.migrate import migrate

        record = migrate(args, for_migration())
    inputs = load_inputs(args)
    inputs.digests.update(stage=STAGE, algorithm=algorithm.__name__, mixed_precision=accelerator().mixed_precision)
    require_same(inputs.digests, record.get("digests", {}), {})
    rows = rehearsed(args, inputs)
    args.micro_batch_size = args.micro_batch_size or rows
    if args.dry_run:
        show_examples(args, inputs)
        return None

    run = start_run(args, inputs, algorithm, undo)
    seed_torch(args.seed)
    summary = algorithm(args, inputs, run)
    on_main(write_json, folder / "summary.json", summary)  # last, because it marks the run as finished
    say(f"\nThe models and logs are in {folder}.")
    return summary


@contextmanager
def refusing_exits() -> Iterator[None]:
    """A user's function that calls exit() would end the run as if it had succeeded."""
    try:
        yield
    except SystemExit as stop:
        frames = traceback.extract_tb(stop.__traceback__)
        callers = [frame for frame in frames if Path(frame.filename).is_file()]
        caller = f"{callers[-1].name} in {callers[-1].filename}"
        raise UserError(f"{caller} has called exit({stop.code!r}) before the run was over.") from stop


def main(argv: list[str] | None = None, settings: type[Args] = Args, algorithm: Any = None) -> Row | None:
    """Given `argv`, returns the summary. Another file can bring `settings`, and an `algorithm` for `experiment`."""
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        check_launch()
        with ExitStack() as undo:
            if HAS_TOOLS:
                from rlhf_tools.runs.command_line import respelt
                from rlhf_tools.runs.failures import explained
                from rlhf_tools.speed.process import tuned

                undo.enter_context(explained())
                undo.enter_context(tuned(words, accelerator.cache_clear))
                words = respelt(words)
            args = parse_args(words, settings)
            set_up_process(args)
            with refusing_exits():
                summary = train(args, algorithm or experiment, undo)
    except UserError as error:
        say(f"Error: {error}", sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("rlhf_tools"):
            raise
        say(f"Error: this run needs the package rlhf_tools. {INSTALL}", sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    return None if argv is None else summary


if __name__ == "__main__":
    main()
    accelerator().end_training()  # only after success: on GPUs, it would wait for a process that has failed
