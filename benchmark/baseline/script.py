"""RLHF for stylistic continuation (Ziegler et al. 2019, arXiv 1909.08593): labels -> reward model -> PPO policy.

    accelerate launch train_policy_sentiment.py --seed 1
    accelerate launch train_policy_sentiment.py --task descriptiveness --queries book.txt --labels labels.json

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
- A share of the queries, with their labels, is held out for evaluation.
- The original book passages are lost; the `paper` preset reads windows of BookCorpusOpen.

Shapes: B rows, Q query tokens, P prompt tokens (prefix + query + suffix), R response tokens, T = P + R,
N responses per label, H hidden size, V vocabulary size. Queries are padded on the left, responses on the right.
"""

import copy
import functools
import hashlib
import heapq
import importlib.util
import inspect
import json
import math
import operator
import os
import pprint
import random
import re
import shutil
import signal
import statistics
import sys
import time
import unicodedata
import uuid
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import chain, cycle, islice, pairwise, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal, TypeVar
from urllib.request import urlretrieve

import filelock
import numpy as np
import torch
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env, send_to_device
from annotated_types import Interval
from huggingface_hub.constants import HF_ASSETS_CACHE
from pydantic import AfterValidator, TypeAdapter, ValidationError
from pydantic_core import to_json
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer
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

    # Text
    query_length: Size = 64
    """The most tokens in a query. With your own data, the default is its longest query."""
    response_length: Size = 24
    """Tokens sampled per response. With your own labels, the default is their longest response."""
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
    """The score of a response that does not end. None: -1 for a reward model, else below the batch's lowest."""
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
    """CPU threads per process. None: your OMP_NUM_THREADS, or with rlhf_tools a share of the usable cores."""
    compile: bool = False
    """Compile PPO's decode step; on CUDA, capture it as a graph."""
    encoding: str | None = None
    """Of the text files, such as shift_jis. None tells it from their bytes."""
    dry_run: bool = False
    """Read the data, rehearse each stage, show the settings and some examples, and stop."""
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
            kl_target=6.0,
        )
    return dict(
        base_model="distilbert/distilgpt2",
        trainable_layers=2,
        judge="distilbert/distilbert-base-uncased-finetuned-sst-2-english" if task == "sentiment" else "word_list",
        query_length=6,
        response_length=12,
        truncate_after=8,
        num_labels=320,
        reward_lr=3e-3,
        reward_batch_size=8,
        normalize_samples=64,
        total_episodes=448,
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
TASK_QUERY_LIMIT = 8192  # tokens; for longer queries, which can take all memory, give --query-length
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
    made_at: float = field(default_factory=time.perf_counter)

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

    def __init__(self, weights: Any, lr: float = 1.0, **options: Any) -> None:
        super().__init__(weights, lr, **options)
        self.register_step_pre_hook(self.correct_epsilon)

    def correct_epsilon(self, *_: Any) -> None:
        for group in self.param_groups:
            given = group.setdefault("given_eps", group["eps"])
            group["steps"] = group.get("steps", 0) + 1
            group["eps"] = given / math.sqrt(1 - group["betas"][1] ** group["steps"])


def make_adam(model: nn.Module) -> Optimizer:
    """Any optimizer will do. It gets the flag's rate, except in a parameter group that names a rate of its own."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return TensorFlowAdam(weights, eps=1e-5, fused=True)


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
    return [(order[done : done + size], args.reward_lr * (1 - done / count)) for done in range(0, count, size)]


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
    learner, optimizer = prepare(model, make_adam(model), args.reward_lr)
    run.reward_models.append(model)
    stage = run.restore(f"reward{len(run.reward_models)}", model, optimizer)

    # 2. Put its scores on the scale of the labels.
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
    made_at: float = field(default_factory=time.perf_counter)

    @property
    def kl(self) -> Tensor:
        """(B,) log pi(y|x) - log rho(y|x), whose mean estimates KL(pi, rho)."""
        return (self.logprobs - self.ref_logprobs).sum(1)

    @functools.cached_property
    def rewards(self) -> Tensor:
        """(B, R) equation 2, spread over the tokens: R(x, y) = r(x, y) - beta * log(pi(y|x) / rho(y|x))."""
        return -self.kl_coef * (self.logprobs - self.ref_logprobs) + self.episodes.is_last * self.scores[:, None]

    def select(self, rows: Tensor) -> "Rollout":
        """The rows with these indices, in this order. Rejection sampling is one call of this."""
        selected = copy.copy(self)
        vars(selected).update({name: value[rows] for name, value in vars(self).items() if torch.is_tensor(value)})
        queries = [self.episodes.queries[row] for row in rows.tolist()]
        selected.episodes = Episodes(queries, self.episodes.tokens[rows], self.episodes.responses[rows])
        return selected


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
    truncated, penalized = truncate(episodes.responses, codec.truncate, args.truncate_after)
    penalized |= truncate(episodes.responses, codec.eos, 0)[1]
    scores = score(args, codec, models.scorer, episodes, truncated)
    scores[penalized] = penalty_score(args, models.scorer, scores)
    judge_scores = None if models.judge is None else score(args, codec, models.judge, episodes, truncated, "judge")

    # 2. Each token's log-probability under the policy and the reference, and the value of the state before it.
    logprobs, ref_logprobs, values = outputs = torch.zeros(3, *episodes.responses.shape, device=device())
    for rows, tokens in micro_batches(episodes.tokens, args.rows_per_pass):
        ref_logprobs[rows] = models.reference(tokens, args.response_length)[0]
        logprobs[rows], _, hidden = models.policy(tokens, args.response_length)
        values[rows] = models.critic(hidden, tokens) * episodes.mask[rows]
    logprobs, ref_logprobs, values = sum_over_processes(outputs)

    return Rollout(episodes, logprobs, ref_logprobs, values, truncated, penalized, scores, judge_scores, kl_coef)


def shape_rewards(args: Args, run: "Run", rollout: Rollout) -> Rollout:
    """What PPO learns from: return replace(rollout, scores=...) or rollout.select(rows). Keep state in run.kept."""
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
    rewards = rollout.rewards - rollout.episodes.is_last * rollout.scores[mask.any(1)].mean()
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
    models.prepared, optimizer = prepare(learner, make_adam(learner), args.lr)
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
        require("rlhf_tools" not in str(error), f"{what}: the package rlhf_tools is needed. {INSTALL}")
        raise
    except errors as error:
        raise UserError(f"{what}: {error}") from error


@functools.cache
def accelerator() -> Accelerator:
    # A copy may leave some weights out of its loss, as GRPO does with the critic.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=2))  # while the main process downloads and reads
    return Accelerator(cpu=torch.mps.is_available(), kwargs_handlers=[ddp, patience])  # Apple's GPUs are untried


def device() -> torch.device:
    return accelerator().device


def without_secrets(text: str) -> str:
    """A URL's password and query string often hold a token."""
    return re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?\"']*)(\?[^\s\"']*)?", r"\1\2", text)


def say(text: str, file: Any = None) -> None:
    """Once for all processes. Users' text must come through !r, which keeps control characters harmless."""
    with suppress(BrokenPipeError, UnicodeError):  # neither a stopped `tee` nor a missing letter may end the run
        if file or accelerator().is_main_process:
            print(without_secrets(text), file=file, flush=True)


def one_line(results: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:z.2f}" for name, value in results.items())


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    return tqdm(items, title, leave=False, disable=not accelerator().is_main_process or None)


def on_main(function: Callable[..., Item], *arguments: Any) -> Item:
    """Call `function` on the main process only. Every process gets its result, or its UserError."""
    try:
        outcome: Any = function(*arguments) if accelerator().is_main_process else None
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
    path.parent.mkdir(parents=True, exist_ok=True)
    with blame(f"cannot write {path}", Exception), TemporaryDirectory(prefix=".partial", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        if path.is_dir():
            path.rename(Path(folder, "old"))
        partial.replace(path)


def read_json(path: Path) -> Row:
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_json(path: Path, content: Row) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, default=str))


def read_jsonl(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def rng(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Randomness is derived from where it is used, so resuming or adding processes changes no draw."""
    return np.random.default_rng([seed, index, *purpose.encode()])


def seed_torch(*where: Any) -> None:
    torch.manual_seed(int(digest(*where), 16))


# --- Tokens -----------------------------------------------------------------------------------------------------------


def pad(rows: Sequence[Tokens], left: bool = False) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, True, PAD, "left" if left else "right").to(device())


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
        text = text[:150_000] + text[150_000:][-150_000:]  # no model reads the middle, which could take gigabytes
        return tokenizer.encode(unicodedata.normalize("NFC", text), add_special_tokens=False)

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode([token for token in tokens if token != PAD])

    def response_text(self, tokens: Tokens) -> str:
        """Up to the first end token, which is what the saved policy writes."""
        return self.continuing.decode(list(takewhile(lambda token: token not in (PAD, *self.end_tokens), tokens)))

    @property
    def is_gpt2(self) -> bool:
        return self.tokenizer.convert_tokens_to_ids("<|endoftext|>") == 50256

    def spellings(self, text: str | None) -> list[int]:
        """With GPT-2, exactly one token, as in the original. Elsewhere any token that holds the text, such as `▁.`"""
        if text is None:
            return []
        holds = operator.eq if self.is_gpt2 else operator.contains
        tokens = [token for token in range(len(self.tokenizer)) if holds(self.continuing.decode([token]), text)]
        require(text and tokens, f"{text!r} must be one token of the base model.")
        return tokens


def load_tokenizer(model: Any) -> Any:
    """Truncation is on the left, so that a text that is too long for a classifier keeps its response."""
    return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False, truncation_side="left")


def load_codec(args: Args, model: Any) -> Codec:
    """The start, end and truncate texts are looked up later, once the data has settled them."""
    tokenizer = load_tokenizer(model)
    codec = Codec(tokenizer, continuing=tokenizer)
    if args.chat or codec.decode(2 * codec.encode("a")) != "aa":
        from rlhf_tools.features.tokens import Continuation

        continuing = Continuation(tokenizer)  # SentencePiece puts a space before a text, and takes it off again
        codec.continuing = continuing
        codec.chat = args.chat and continuing.chat(args.query_prefix, args.query_suffix, args.enable_thinking)
    ends = [tokenizer.eos_token_id, model.generation_config.eos_token_id]
    if codec.chat:
        ends.insert(0, codec.chat.closing_token)
    else:
        codec.prefix = codec.encode(args.query_prefix)
        codec.suffix = codec.encode(args.query_suffix, continues=True)
    codec.end_tokens = [int(token) for token in np.hstack(ends) if token in range(len(tokenizer))]
    codec.eos = codec.end_tokens if args.stop_at_eos else []
    return codec


# --- Reading rows -----------------------------------------------------------------------------------------------------

QUERY_FIELDS = ("query", "prompt", "post", "article", "text")
OUR_FIELDS = re.compile(
    r"(?i)\b(query|prompt|post|article|text|chosen|rejected|sample\d?|best|score|difference|split)\b"
)
DOUBTFUL_TEXT = re.compile(r"(?i)^\s*(\[\s*\{|$)|^(true|false|[012ab])$|[\ud800-\udfff]")
CACHE = Path(HF_ASSETS_CACHE, "rlhf-reference")


def parse_file(path: Path) -> list[Any]:
    """The rows of JSON or JSON Lines, or the lines of a text that can be neither a table nor a book. Else none."""
    text = path.read_text("utf-8-sig").strip()
    lines = text.split("\n")
    parse = json.JSONDecoder(parse_int=functools.cache(int)).decode  # shared numbers save 1 GB on TL;DR's labels
    if text.startswith("["):
        return parse(text)
    if text.startswith("{"):
        return list(map(parse, lines))
    if path.suffix != ".txt" or re.search(r"[\0\t\x1b]|\n\s*\n", text) or OUR_FIELDS.search(lines[0]):
        return []
    return [{"query": line.strip()} for line in lines]


def query_field(row: Row) -> str:
    return next((name for name in QUERY_FIELDS if name in row), "query")


def label_fields(row: Row) -> tuple[list[str], str]:
    """The fields of a label's responses, and the field of its target."""
    if "chosen" in row:
        return ["chosen", "rejected"], "best"
    names = sorted(filter(re.compile(r"sample\d?").fullmatch, row))
    return names, min(row.keys() & {"best", "difference"}, default="score")


def is_text(value: Any) -> bool:
    """GPT-2's token ids, as in the original's labels, or text; but none that may be messages, or point at a column."""
    return is_ids(value) or (isinstance(value, str) and not DOUBTFUL_TEXT.search(value))


def is_plain(row: Any, labelled: bool) -> bool:
    """Whether a row is in our own fields, and leaves no doubt about what they hold."""
    if not isinstance(row, dict) or any(OUR_FIELDS.fullmatch(name) for name in row if not name.islower()):
        return False
    query = row.get(query_field(row))
    if not labelled:
        return is_text(query)
    names, kind = label_fields(row)
    responses = list(map(row.get, names))
    has_target = "chosen" in row or re.fullmatch(r"None|-?[\d.]+", repr(row.get(kind, "")))
    repeats_the_query = all(str(response).startswith(str(query)) for response in responses)
    return bool(has_target) and all(map(is_text, [query, *responses])) and not repeats_the_query


def source_rows(args: Args, source: str | None, labelled: bool) -> Sequence[Row]:
    """Plain rows from a file, a URL or a Hub data set. The package turns all else into such rows."""
    rows: Any = []
    if not source:
        return rows
    if HAS_TOOLS:
        from rlhf_tools.data import reader
    name, config, split, *_ = f"{source}::".split(":")
    with blame(source, Exception):
        if name in ("http", "https"):
            source = reader.download(source) if HAS_TOOLS else urlretrieve(source)[0]
        if re.fullmatch(r"\w[\w.-]*/[\w-]+", name) and not Path(name).exists():
            import datasets

            rows = datasets.load_dataset(name, config or None, split=split or "train")
        else:
            with suppress(OSError, ValueError, RecursionError):
                rows = parse_file(Path(source))
        if rows and not (args.chat or args.encoding) and all(is_plain(row, labelled) for row in rows):
            return rows
        require(HAS_TOOLS, f"alone, this script reads only clean JSON, JSON Lines and lines of text. {INSTALL}")
        return reader.read_rows(source, labelled, args.task, args.chat, args.encoding)


def is_book(row: Row) -> bool:
    return query_field(row) == "text" and len(row["text"]) > 20_000


def split_books(args: Args, rows: Iterable[Row]) -> Iterator[Row]:
    """With --start-text, a book gives windows that never overlap, as in the original. Otherwise, its paragraphs."""
    width = 8 * args.query_length  # characters: room for the end of a sentence, and for a query after it
    for row in rows:
        if is_book(row):
            book = re.sub(r"\s*\n\s*", "\n", row["text"])
            parts = re.findall(f"(?s).{{1,{width}}}" if args.start_text else ".+", book)
            yield from ({"query": part, "split": row.get("split")} for part in parts)
        else:
            yield row


def at_most(count: int, items: Iterable[Item]) -> list[Item]:
    """Drawn from all the items, and shuffled, because a file may be sorted. Every seed draws the same."""
    generator = random.Random(0)
    return heapq.nsmallest(count, items, key=lambda _: generator.random())


# --- Queries and labels -----------------------------------------------------------------------------------------------

OPENAI_PAD = 50259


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

    notes: Row  # the sources' digests, how many labels were read, and the lengths that were taken from the data
    labels: list[Label]
    queries: list[Query]

    def save(self, path: Path) -> None:
        with atomic(path) as partial, partial.open("wb") as file:
            file.writelines(to_json(item, fallback=list) + b"\n" for item in (self.notes, *self.labels, *self.queries))


def load_data(path: Path) -> Data:
    with path.open("rb") as file:
        notes = json.loads(next(file))
        items: list[Any] = list(map(TypeAdapter(Label | Query).validate_json, file))
    labels = [item for item in items if isinstance(item, Label)]
    return Data(notes, labels, items[len(labels) :])


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int} and min(value) >= 0


def unpadded(ids: list[int]) -> list[int]:
    return [token for token in ids if token != OPENAI_PAD]


@functools.cache
def gpt2_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


def as_text(value: Any) -> Any:
    return gpt2_tokenizer().decode(unpadded(value)) if is_ids(value) else value


def place_of(text: Any) -> float:
    """A number in [0, 1) that depends only on a text's words, so that twins, seeds and tokenizers all agree."""
    return int(digest(unicodedata.normalize("NFKC", str(text)).casefold().split()), 16) / 2**64


def is_named_held_out(row: Row) -> bool:
    return bool(re.match("(?i)test|val|dev|eval|held", str(row.get("split"))))


def split(args: Args, rows: Sequence[Row]) -> list[bool]:
    """Which rows are held out: those that the data names, or else those with a low place. Never all, and never none."""
    named = list(map(is_named_held_out, rows))
    if len(set(named)) == 2:
        return named
    places = [place_of(as_text(row[query_field(row)] or row.get("sample"))) for row in rows]
    limits = sorted(set(places))[1:] or [0]  # any of these leaves a row on each side
    limit = args.held_out_fraction and min(max(args.held_out_fraction, limits[0]), limits[-1])
    return [place < limit for place in places]


def keep_twins_together(queries: list[Query]) -> None:
    """Queries that read alike, if only once they are cut, take the side of the first, or of one named as held out."""
    sides: dict[float, bool] = {}
    for query in sorted(queries, key=lambda query: not is_named_held_out(query.columns)):
        query.held_out = sides.setdefault(place_of(query.text), query.held_out)


def make_query(args: Args, codec: Codec, row: Row, held_out: bool, labelled: bool = False) -> Query:
    """It has no tokens if the row is of no use."""
    columns = dict(row)
    value = columns.pop(query_field(row))
    if codec.chat:
        return Query(**codec.chat.fit(as_text(value), args.query_length), columns=columns, held_out=held_out)
    whole = unpadded(value) if is_ids(value) and codec.is_gpt2 else codec.encode(clean_text(args.task, as_text(value)))
    tokens = fit_query(whole, args.query_length, codec.start, codec.end, labelled)
    while codec.decode(tokens[-4:]).endswith("\ufffd"):  # the cut fell inside a character
        tokens.pop()
    return Query(tokens, codec.decode(tokens), tokens != whole, None, columns, held_out)


def make_response(codec: Codec, query: Any, value: Any) -> list[int]:
    """With --stop-at-eos it ends as a sampled one does, because that is where the reward model is read."""
    if is_ids(value) and codec.is_gpt2:
        return unpadded(value)
    text = as_text(value)
    if codec.chat:
        text = codec.chat.answer(text)
    elif re.match(r"\S[^\W\u2e80-\uffff]", str(query)[-1:] + text[:1]):  # two words would touch
        text = " " + text
    return [*codec.encode(text, continues=bool(query)), *codec.eos[:1]] if text else []


def response_tokens(codec: Codec, row: Row) -> list[list[int]]:
    """A run's labels.jsonl also has the tokens that were sampled, which text alone can leave open."""
    values = list(map(row.get, label_fields(row)[0]))
    sampled = row.get("sampled_tokens", [])[-len(values) :]
    if list(map(codec.response_text, sampled)) == values:
        return sampled
    return [make_response(codec, row[query_field(row)], value) for value in values]


def parse_label(args: Args, codec: Codec, row: Row, held_out: bool) -> Label | None:
    """None for a row that says nothing: it has no answer, a text is empty, or its responses are the same."""
    names, kind = label_fields(row)
    target = 0 if "chosen" in row else row[kind]
    rest = {name: row[name] for name in row if name not in (*names, kind, "sampled_tokens")}
    query = make_query(args, codec, rest, held_out, labelled=True)
    responses: list[Tokens] = [tokens[: args.response_length] for tokens in response_tokens(codec, row)]
    is_comparable = kind == "score" or (query.tokens and responses.count(responses[0]) < len(responses))
    if target is None or not all(responses) or not is_comparable:
        return None
    require(kind != "best" or target in range(len(names)), f"a label's best is {target}, but it must count from 0.")
    return Label(kind, query, responses, float(target))


def parse_labels(args: Args, codec: Codec, rows: Sequence[Row], held_out: Iterable[bool]) -> list[Label]:
    labels = list(filter(None, map(functools.partial(parse_label, args, codec), rows, held_out)))
    kinds = {(label.kind, len(label.responses)) for label in labels}
    require(len(kinds) < 2, "the labels differ in their kind, or in their number of responses.")
    return labels


def sorted_labels(args: Args, labels: list[Label], read: int) -> Labels:
    """By side, and within --num-labels."""
    trained = [label for label in labels if not label.query.held_out]
    if len(trained) > args.num_labels:
        trained = at_most(args.num_labels, trained)
    held_out = [label for label in labels if label.query.held_out]
    result = Labels(trained, held_out, read - len(trained + held_out))
    report = "Labels: {read} read, {trained} to train on, {held_out} held out, {skipped} empty, undecided or surplus."
    say(report.format_map(result.counts()))
    return result


def parse_queries(args: Args, codec: Codec, rows: Iterable[Row]) -> list[Query]:
    """At most --max-queries, without repeats and empty ones."""
    drawn = at_most(args.max_queries, split_books(args, rows))
    drawn = list({digest(row): row for row in drawn}.values())
    queries = map(functools.partial(make_query, args, codec), progress(drawn, "Queries"), split(args, drawn))
    return [query for query in queries if query.tokens]


def choose(args: Args, reason: str, **settings: Any) -> None:
    """Set those of the settings that the user has left open, and say what that changes. The first choice stands."""
    for name, value in settings.items():
        if name in args.open_settings and value != getattr(args, name):
            say(f"Using --{name.replace('_', '-')} {value!r}, {reason}.")
            setattr(args, name, value)
    args.open_settings -= set(settings)


def prepare_data(args: Args, codec: Codec, context: int, labels: Sequence[Row], queries: Sequence[Row]) -> Data:
    """Tokenize and split. A length that is still open becomes that of the longest text, if the context allows."""
    if labels and "response_length" in args.open_settings:
        longest = max(len(tokens) for row in labels for tokens in response_tokens(codec, row))
        choose(args, "for the longest response", response_length=min(longest, context * 3 // 4))
    widest = copy.copy(args)
    if "query_length" in args.open_settings:
        widest.query_length = min(context - args.response_length, TASK_QUERY_LIMIT)
    parsed = parse_labels(widest, codec, labels, split(args, labels))
    labelled = [label.query for label in parsed if label.query.tokens]
    unlabelled = parse_queries(args if queries and is_book(queries[0]) else widest, codec, queries)
    require(unlabelled or not queries, "every query is empty, or lacks --start-text or --end-text.")
    keep_twins_together(labelled + unlabelled)
    longest = max((len(query.tokens) for query in labelled + unlabelled), default=args.query_length)
    notes = {"query_length": longest, "response_length": args.response_length}
    return Data(notes, parsed, unlabelled or list({query.text: query for query in labelled}.values()))


def find_marks(args: Args, codec: Codec) -> None:
    codec.start, codec.end, codec.truncate = map(codec.spellings, (args.start_text, args.end_text, args.truncate_text))


def read_data(args: Args, codec: Codec, context: int) -> tuple[Row, Data]:
    """The settings as the data leaves them, and the data; from a cache, if nothing that it depends on has changed."""
    # A preset's lengths, marks and caps were made for its own data. OpenAI's labels and any book count as that.
    labels = source_rows(args, args.labels, labelled=True)
    if labels and args.preset == "paper" and is_ids(labels[0].get("query")):
        args.open_settings -= {"response_length", "truncate_text"}
    elif labels:
        choose(args, "as the labels are your own", queries=None, num_labels=len(labels), truncate_text=None)
    queries = source_rows(args, args.queries, labelled=False)
    if not queries or not ("queries" in args.open_settings or is_book(queries[0])):
        choose(args, "as the queries are no books", start_text=None, end_text=None, truncate_text=None)
    find_marks(args, codec)

    notes = {"labels": digest(*labels), "queries": getattr(queries, "_fingerprint", None) or digest(*queries)}
    code = list(map(inspect.getsource, filter(inspect.isfunction, globals().values())))
    settings = list(map(vars(args).get, DATA_SETTINGS.split())), sorted(args.open_settings), context
    tokenizer = codec.tokenizer.backend_tokenizer.to_str(), codec.tokenizer.chat_template
    path = CACHE / f"{digest(notes, code, settings, tokenizer)}.jsonl"
    if not path.exists():
        prepare_data(args, codec, context, labels, queries).save(path)
    data = load_data(path)
    choose(args, "for the longest text", **data.notes)
    data.notes = {**notes, "labels_read": len(labels)}
    return vars(args), data


# --- Models -----------------------------------------------------------------------------------------------------------


class Fp32Linear(nn.Linear):
    """For every head: GPT-2's logits are near -100, where bf16 has steps of 0.5, and TF32 of 0.06."""

    def forward(self, inputs: Tensor) -> Tensor:
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        with torch.autocast(inputs.device.type, enabled=False):
            outputs = super().forward(inputs.float())
        torch.set_float32_matmul_precision(precision)
        return outputs


def load_pretrained(auto_class: Any, name: str) -> Any:
    """In fp32, without dropout, pickles or remote code, and with no weight left at random."""
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "true"  # or transformers asks the Hub to convert a pickled model
    load = auto_class.from_pretrained
    if (
        find_adapter_config_file(name)
        or type(AutoConfig.from_pretrained(name, trust_remote_code=False)) not in auto_class._model_mapping
    ):
        from rlhf_tools.features.loading import unusual_loader

        load = unusual_loader(auto_class)
    model, info = load(
        name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    require(not info["missing_keys"], f"it has no weights for {info['missing_keys']}.")
    if type(model.get_output_embeddings()) is nn.Linear:
        model.get_output_embeddings().__class__ = Fp32Linear
    model.get_input_embeddings().padding_idx = None  # the pad id is often end-of-text, which must be trained
    model.to(device()).eval()
    if HAS_TOOLS:
        from rlhf_tools.speed.models import speed_up

        speed_up(model)  # beneath the model's forward; it changes nothing but rounding
    return model


def clone(model: Any) -> Any:
    """A copy whose frozen weights use the original's memory."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in frozen})


def call(model: Any, tokens: Tensor, new: int = 0, **options: Any) -> Any:
    """The model's own forward pass on padded rows: on all tokens, or with a cache on the `new` last."""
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
        return call(self.model, tokens, use_cache=False).last_hidden_state  # (B, T, H)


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
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.extend(inputs)):
            logits = call(self.model, tokens[:, :-1], logits_to_keep=length, use_cache=False).logits[:, -length:]
        distributions = (logits / (temperature or self.temperature)).log_softmax(-1)  # (B, R, V)
        responses = tokens[:, -length:]
        logprobs = distributions.gather(2, responses.clamp(min=0)[..., None])[..., 0]
        return logprobs * (responses != PAD), distributions, states[0][:, -length:]

    def predict(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """(B, V) log-probabilities of the next token, and the cache for the call after this one."""
        output = call(self.model, tokens, cache is not None, logits_to_keep=1, use_cache=self.use_cache, cache=cache)
        return (output.logits[:, -1] / self.temperature).log_softmax(-1), output.get("cache")


@torch.no_grad()
def is_consistent(model: LanguageModel) -> bool:
    """Some families let padding or later tokens into their state, which would make every figure wrong in silence."""
    truth = model(pad([[1, 5, 2, 7]]), 2)[1][:, 0]  # after the second token
    _, cache = model.predict(pad([[PAD, 1]]))
    sampled, _ = model.predict(pad([[PAD, 1, 5]]), cache)
    tolerance = 0.1 if accelerator().native_amp else 0.005
    return bool((sampled - truth).std() <= tolerance * truth.std())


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
        language_model.use_cache = is_consistent(language_model)  # a recurrent model's cache cannot take our mask
        require(is_consistent(language_model), "it reads padding or later tokens, or samples unlike it trains.")
    return language_model


def micro_batches(tokens: Tensor, size: int, among: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's rows and their tokens, grouped by length so that little is padding."""
    rows = torch.arange(len(tokens), device=device()) if among is None else among.sort().values
    rows = rows[accelerator().process_index :: accelerator().num_processes]
    padding, order = (tokens[rows] != PAD).int().argmax(1).sort(stable=True)
    for group, skip in zip(rows[order].split(size), padding[::size].tolist(), strict=False):
        yield group, tokens[group, skip:]


# --- Sampling ---------------------------------------------------------------------------------------------------------


def draw(seed: int, purpose: str, episodes: range, pool: Sequence[Query], length: int) -> tuple[list[Query], Tensor]:
    """Each episode's query, and two uniform numbers in (0, 1] for each of its tokens."""
    generators = [rng(seed, purpose, episode) for episode in episodes]
    queries = [pool[int(generator.integers(len(pool)))] for generator in generators]
    uniforms = np.stack([1 - generator.random((length, 2), np.float32) for generator in generators])
    return queries, torch.tensor(uniforms, device=device())  # (B, R, 2)


def draw_batch(args: Args, pool: Sequence[Query], update: int, group_size: int = 1) -> tuple[list[Query], Tensor]:
    """The draws of one update. Each `group_size` episodes in a row share a query."""
    episodes = range(update * args.batch_size, (update + 1) * args.batch_size)
    queries, uniforms = draw(args.seed, "episode", episodes, pool, args.response_length)
    return [queries[row - row % group_size] for row in range(len(queries))], uniforms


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
    rows = []
    for tokens in sample(args, Codec(codec.tokenizer), writer, *draws).tokens:
        words = codec.response_text(tokens[tokens != PAD].tolist()).split()
        rows.append({"query": codec.decode(codec.encode(" ".join(words))[: args.query_length])})
    return parse_queries(args, codec, rows)


# --- Scoring ----------------------------------------------------------------------------------------------------------

Scorer = nn.Module | Callable[..., Any]  # a module has RewardModel's forward; a function takes queries and responses
BLANK_LOG_ODDS = -10.0  # a sentiment classifier finds a run of line breaks positive


def is_blank(text: str) -> bool:
    return not any(map(str.isalnum, text))


def load_function(spec: str) -> Callable[..., Any]:
    """FILE.py:NAME, with its folder on the path for its siblings."""
    file, _, name = spec.rpartition(":")
    path = Path(file).resolve()
    sys.path.insert(0, str(path.parent))
    module: Any = path.is_file() and importlib.import_module(path.stem)
    is_found = hasattr(module, name) and path.samefile(inspect.getfile(module))
    require(is_found, f"cannot load {spec}. Give FILE.py:NAME, where no other module has the file's name.")
    return getattr(module, name)


def score_parts(function: Any, queries: Sequence[Query], responses: list[str]) -> tuple[Tensor, Row]:
    """(B,) a function's scores, and the means of any parts that the package has found in them."""
    options = {"records": queries} if hasattr(function, "parts") else {}
    result = function([query.text for query in queries], responses, **options)
    with blame(f"a scorer must return a finite number for each response, not {result!r:.200}", Exception):
        scores = torch.as_tensor(result).float().cpu().reshape(len(responses))
        require(scores.isfinite().all(), "one is not finite.")
    return scores, getattr(function, "parts", {})


@dataclass
class Classifier:
    """Another project's sequence classifier, as a scorer: the log odds of its second class."""

    model: Any
    tokenizer: Any
    has_sign = True  # 0 parts good from bad

    def __call__(self, queries: list[str], responses: list[str]) -> Tensor:
        texts = list(map(operator.add, queries, responses))
        logits = []
        for start in range(0, len(texts), 32):
            batch = self.tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
            logits += self.model(**batch.to(device())).logits
        log_odds = torch.stack(logits).diff()[:, 0]
        log_odds[list(map(is_blank, responses))] = BLANK_LOG_ODDS
        return log_odds


def reward_model_in(spec: str) -> str:
    """A run's folder stands for its reward model."""
    return f"{spec}/reward_model" if Path(spec, "reward_model").is_dir() else spec


def load_scorer(args: Args, codec: Codec, spec: str, form: str | None, good_class: str | None) -> Scorer:
    """One of our reward models, a sentiment classifier or a function. The package adapts all other kinds."""
    scorer: Any
    if spec in BUILT_IN_JUDGES or ".py:" in spec:
        scorer = BUILT_IN_JUDGES.get(spec) or load_function(spec)
        is_plain = list(inspect.signature(scorer).parameters) == ["queries", "responses"] and not HAS_TOOLS
    else:
        with blame(f"cannot use {spec} as a reward model or classifier", Exception):
            model = load_pretrained(AutoModelForSequenceClassification, reward_model_in(spec))
            tokenizer = load_tokenizer(model)
        if hasattr(model.config, "trained_for") and codec.tokenizer.vocab.items() <= tokenizer.vocab.items():
            make_trainable(args, model.base_model)  # for --critic-from-reward
            ours = RewardModel(Body(model.base_model), rng(0, "overwritten"))  # it reads the sampled tokens themselves
            ours.head.weight = model.score.weight
            ours.bias.data += model.config.score_offset
            return ours
        scorer = Classifier(model, tokenizer)
        is_plain = model.config.id2label == {0: "NEGATIVE", 1: "POSITIVE"} and not (form or good_class or args.chat)
    if is_plain:
        return scorer
    from rlhf_tools.features.scorers import adapted

    return adapted(scorer, form, good_class, args.query_prefix, args.query_suffix)


@torch.no_grad()
def score(
    args: Args, codec: Codec, scorer: Scorer, episodes: Episodes, responses: Tensor, role: str = "score"
) -> Tensor:
    """(B,) scores of the bare queries with `responses`, which are the episodes' own, perhaps truncated."""
    if not isinstance(scorer, nn.Module):
        scores, parts = on_main(
            score_parts, scorer, episodes.queries, list(map(codec.response_text, responses.tolist()))
        )
        episodes.notes |= {f"{role}/{name}": mean for name, mean in parts.items()}
        return scores.to(device())
    tokens = torch.cat([pad([query.tokens for query in episodes.queries], left=True), responses], 1)
    scores = torch.zeros(len(tokens), device=device())
    for rows, part in micro_batches(tokens, args.rows_per_pass):
        scores[rows] = scorer(part)
    return sum_over_processes(scores)


def label_rewards(args: Args, model: nn.Module, labels: Sequence[Label]) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's rows and their (B, N) rewards, by micro-batch."""
    count = len(labels[0].responses)
    queries = pad([label.query.tokens or [PAD] for label in labels], left=True)
    responses = pad([response for label in labels for response in label.responses]).unflatten(0, (-1, count))
    for rows, part in accumulate(model, micro_batches(queries, math.ceil(args.rows_per_pass / count))):
        tokens = torch.cat([part.repeat_interleave(count, 0), responses[rows].flatten(0, 1)], 1)
        yield rows, model(tokens).view(-1, count)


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
    """accelerator.prepare. `lr` is the flag's rate, from which a parameter group may depart by naming its own."""
    for group in optimizer.param_groups:
        group.setdefault("lr_ratio", 1.0 if group["lr"] == optimizer.defaults["lr"] else group["lr"] / lr)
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
    for weight in weights:  # DDP takes the mean, but each loss is already divided by the whole minibatch's size
        weight.grad *= accelerator().num_processes
    norm = accelerator().clip_grad_norm_(weights, max_grad_norm or math.inf)
    require(norm.isfinite() or accelerator().scaler, "the loss or its gradient is not finite. Try a lower rate.")
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


class Totals(list[Row]):
    """Statistics of micro-batches, to be added up."""

    def add(self, terms: dict[str, Tensor]) -> None:
        self.append({name: term.item() for name, term in terms.items()})

    def over_processes(self) -> dict[str, float]:
        shares = gather_object(self)
        return {name: sum(share[name] for share in shares) for name in shares[0]}


def moments(name: str, values: Tensor) -> dict[str, float]:
    return {f"{name}/mean": values.mean().item(), f"{name}/var": values.var(correction=0).item()}


# --- The run's files --------------------------------------------------------------------------------------------------

FORMAT_VERSION = 2
LOGS = ("metrics.jsonl", "reward_metrics.jsonl", "samples.jsonl", "eval_metrics.jsonl")
SECONDS_BETWEEN_SAVES = 600


def write_checkpoint(path: Path, state: Row) -> None:
    with atomic(path) as partial:
        torch.save(state, partial)
        torch.load(partial, "cpu", weights_only=True, mmap=True)  # now, in case run.kept holds what cannot be loaded
        if path.name == "last.pt" and path.exists():
            path.replace(path.with_stem("previous"))


def read_checkpoint(path: Path) -> Row:
    """Nothing in the file is run."""
    with blame(f"{path} is damaged. Move it away, to go on from the checkpoint before it", Exception):
        require(not zipfile.ZipFile(path).testzip(), "a checksum is wrong.")  # torch.load ignores them
        return torch.load(path, "cpu", weights_only=True)


class Run:
    """A run's folder, and the state that its checkpoints hold. Only the main process touches the disk."""

    wandb: Any = None
    labels: Labels  # those that the last reward model was trained on
    kept_scorer: str | None = ""  # the digest of the scorer in reward_model/
    can_save = False  # whether `state` is that after a step, and no checkpoint has it
    in_steps = False  # whether a signal must wait for the end of a step
    must_stop = False

    def __init__(self, args: Args, inputs: "Inputs", undo: ExitStack) -> None:
        self.args = args
        self.folder = Path(args.output_dir)
        self.lock = filelock.FileLock(self.folder / ".lock", timeout=0)
        undo.callback(self.lock.release)
        self.state: Row = on_main(self.open, inputs)
        self.kept: Row = send_to_device(self.state["kept"], device())
        self.base_memory = {tensor.data_ptr(): tensor for tensor in inputs.base.state_dict().values()}
        self.reward_models: list[RewardModel] = []  # those of this round
        self.saved_at = time.monotonic()

    @property
    def round(self) -> int:
        return len(self.state["rounds"]) - 1  # always 0 with offline labels

    def open(self, inputs: "Inputs") -> Row:
        """Start the run, or go back to its last checkpoint. Returns its state."""
        folder = self.folder
        with blame(f"cannot use {folder}"):
            self.lock.acquire()
            if not run_to_resume(self.args):
                inputs.data.save(folder / "prepared_data.jsonl")
                shutil.copyfile(__file__, folder / "script.py")
                facts = {
                    "format_version": FORMAT_VERSION,
                    "run_id": uuid.uuid4().hex,
                    "digests": inputs.digests,
                    "open_settings": [],
                }
                write_json(folder / "args.json", vars(self.args) | facts)
        state: Row = dict(stages={}, rounds=[{}], kept={}, log_sizes=dict.fromkeys(LOGS, 0), reward_steps=0)
        for path in folder / "checkpoints/last.pt", folder / "checkpoints/previous.pt":
            if path.exists():
                say(f"Resuming from {path}.")
                state = read_checkpoint(path)
                break
        for name in *LOGS, "labels.jsonl":  # what follows the checkpoint is computed again; whole labels all stay
            path = folder / name
            path.touch()
            os.truncate(path, path.read_bytes().rfind(b"\n", 0, state["log_sizes"].get(name)) + 1)
        return state

    def start_wandb(self) -> None:
        """Its own record of the machine is off, because that holds the command line, and so any token in a URL."""
        import wandb

        config = json.loads(without_secrets((self.folder / "args.json").read_text()))
        quiet = wandb.Settings(console="off", x_disable_meta=True, resume="allow")
        self.wandb = wandb.init(
            project=self.args.wandb_project,
            dir=self.folder.resolve(),
            id=config["run_id"],
            config=config,
            settings=quiet,
        )
        self.wandb.define_metric("*", step_metric="global_step")

    def save(self) -> None:
        """Write a checkpoint, if there is a finished step that none holds."""
        if self.can_save and accelerator().is_main_process:
            self.can_save = False
            write_checkpoint(self.folder / "checkpoints/last.pt", self.state)
            self.saved_at = time.monotonic()

    def pause(self) -> None:
        """Save, and let a signal stop the run at once, as it must while a person labels."""
        self.save()
        self.in_steps = False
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
        self.can_save = False
        for weight in chain(*(group["params"] for group in optimizer.param_groups)):
            if weight.requires_grad and weight.data_ptr() in self.base_memory:
                weight.data = weight.data.clone()

    def restore(self, name: str, model: nn.Module, optimizer: Any) -> Row:
        """Bring a model and its optimizer to where their stage stood. Returns the dict that checkpoints hold of it."""
        optimizer.optimizer.register_step_pre_hook(self.before_step)
        stage = self.state["stages"].setdefault(name, {"step": 0, "weights": {}})
        weights = on_main(read_checkpoint, self.folder / stage["file"]) if "file" in stage else stage["weights"]
        tensors = model.state_dict(keep_vars=True)
        with blame("the checkpoint does not fit this script"):
            for key, saved in weights.items():
                tensors[key].data = saved.to(device())
            if stage.get("optimizer"):
                optimizer.load_state_dict(stage["optimizer"])
        return stage

    def start_step(self, stage: Row) -> None:
        self.in_steps = True
        seed_torch(self.args.seed, self.round, stage["step"])

    def end_step(self, stage: Row, model: nn.Module, optimizer: Optimizer) -> None:
        """Count a step as done. Save if that is due, and stop if a signal has asked for it."""
        stage.update(step=stage["step"] + 1, weights=self.own_weights(model), optimizer=optimizer.state_dict())
        self.state["kept"] = copy.deepcopy(self.kept)
        self.can_save = True
        if accelerator().is_main_process:
            self.state["log_sizes"] = {name: os.path.getsize(self.folder / name) for name in LOGS}
        is_overdue = time.monotonic() > self.saved_at + SECONDS_BETWEEN_SAVES
        if is_overdue or stage["step"] % (self.args.save_interval or math.inf) == 0:
            self.save()
        self.stop_if_signalled()

    def finish_reward_stage(self, stage: Row, model: nn.Module, optimizer: Optimizer, results: Row) -> None:
        """Its weights are written once, to a file that later checkpoints only name."""
        file = f"checkpoints/reward{len(self.reward_models)}-{self.round % 2}.pt"  # previous.pt may name the other
        on_main(write_checkpoint, self.folder / file, self.own_weights(model))
        stage.update(file=file, results=results, weights={}, optimizer=None)
        optimizer.state.clear()  # accelerate would keep Adam's moments
        self.can_save = True
        self.pause()

    def stop_if_signalled(self) -> None:
        if any(gather_object([self.must_stop])):
            raise KeyboardInterrupt

    def interrupt(self, *_: Any) -> None:
        """Ctrl-C or SIGTERM: finish the step, save and exit. A second Ctrl-C does not wait for the step."""
        self.must_stop = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        say(f"\nStopping. To go on, run with --output-dir {self.folder} --resume", sys.stderr)
        self.save()  # the step before this one, because a launcher may not wait
        if not self.in_steps:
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
        with suppress(Exception):  # without wandb, or if it fails, the files still get everything
            self.wandb.log(row)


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
    tokenizer.chat_template = codec.chat and codec.chat.for_scoring(codec.decode(codec.eos[:1]))

    body = clone(merged(args, model.body.model, path))
    seed_torch(args.seed)  # for the pad token's embedding, which is never read
    body.resize_token_embeddings(max(len(tokenizer), len(body.get_input_embeddings().weight)), mean_resizing=False)
    body.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    body.config.update({"num_labels": 1, "problem_type": "regression", "architectures": None})
    body.config.trained_for = {name: getattr(args, name) for name in TRAINED_FOR.split()}
    body.config.score_offset = (model.gain * model.head.bias + model.bias).item()  # a classifier's head has no bias
    weights = body.state_dict(prefix=f"{body.base_model_prefix}.") | {"score.weight": model.gain * model.head.weight}
    if len(list(model.children())) > 2:
        say("A saved reward model has room for one head only. Your further layers stay in checkpoints/reward*.pt.")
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
TRAINED_FOR = "query_length response_length truncate_text truncate_after stop_at_eos chat enable_thinking"
DATA_SETTINGS = f"{TRAINED_FOR} task max_queries held_out_fraction query_prefix query_suffix start_text end_text"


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


def digest_of(model: nn.Module) -> str:
    """Of its weights, in a way that every device agrees on."""
    return digest([weight.data.view(torch.int32).sum(dtype=torch.int32).item() for weight in model.parameters()])


def load_inputs(args: Args) -> Inputs:
    """The models that the flags name, and the data: what a stopped run has kept, or else what the sources give."""
    base = load_language_model(args, args.base_model)
    codec = load_codec(args, base.model)
    context = getattr(base.model.config.get_text_config(), "max_position_embeddings", 1_000_000)
    context -= len(codec.prefix) + len(codec.suffix)
    if on_main(run_to_resume, args):
        data = on_main(load_data, Path(args.output_dir, "prepared_data.jsonl"))
    else:
        args.__dict__, data = on_main(read_data, args, codec, context)
    find_marks(args, codec)
    require(args.query_length + args.response_length <= context, "the lengths exceed what the model can read.")
    require(not codec.truncate or args.truncate_after < args.response_length, "--truncate-after exceeds the response.")

    data.queries = data.queries or write_queries(args, codec, base)
    trained = [query for query in data.queries if not query.held_out]
    held_out = [query for query in data.queries if query.held_out]
    say(f"Queries: {len(trained)} to train on, {len(held_out)} held out.")
    inputs = Inputs(codec, base, data, trained, held_out, data.notes | {"base_model": digest_of(base)})
    if args.labels:
        inputs.labels = sorted_labels(args, data.labels, data.notes["labels_read"])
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
    return inputs


def question(codec: Codec, query: Query, responses: Tensor) -> Row:
    """A row of labels.jsonl, as yet without its answer."""
    tokens = [response[response != PAD].tolist() for response in responses]
    row: Row = {f"sample{index}": codec.response_text(response) for index, response in enumerate(tokens)}
    side = "held_out" if query.held_out else "train"
    return {"query": query.messages or query.text, **row, "split": side, "sampled_tokens": tokens}


def collect_labels(args: Args, inputs: Inputs, run: Run, model: LanguageModel, wanted: range) -> Labels:
    """The `wanted` rows of labels.jsonl. Those that it lacks are made now, each the best of four samples of `model`."""
    codec = inputs.codec
    path = run.folder / "labels.jsonl"
    missing = range(len(on_main(read_jsonl, path)), wanted.stop)
    run.pause()
    if missing:
        pool = inputs.queries + inputs.held_out
        queries, uniforms = draw(args.seed, "label", missing, pool, 4 * args.response_length)
        fourfold = [query for query in queries for _ in range(4)]
        episodes = sample(args, codec, model, fourfold, uniforms.view(len(fourfold), -1, 2))
        responses, _ = truncate(episodes.responses, codec.truncate, args.truncate_after)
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
    return sorted_labels(args, parse_labels(args, codec, rows, map(is_named_held_out, rows)), len(rows))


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
    path = run.folder / "reward_model"
    if isinstance(scorer, RewardModel):
        return on_main(save_reward_model, args, inputs.codec, scorer, path)
    on_main(shutil.rmtree, path)
    for number, member in enumerate(run.reward_models, 1):
        on_main(save_reward_model, args, inputs.codec, member, path / f"member{number}")


def reward_summary(run: Run) -> Row:
    return {"rounds": run.state["rounds"], **run.state["rounds"][-1]}


def describe(codec: Codec, rollout: Rollout, judge: Scorer | None = None) -> dict[str, float]:
    """What the policy wrote and how it scored."""
    responses = rollout.truncated.tolist()
    bigrams = [pair for pair in chain(*map(pairwise, responses)) if PAD not in pair]
    each = {
        "score": rollout.scores,
        "kl": rollout.kl,
        "entropy": -rollout.logprobs.sum(1),
        "penalty_rate": rollout.penalized,
        "blank_rate": torch.tensor([is_blank(codec.response_text(response)) for response in responses]),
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
        row[f"ppo/{name}"] = statistics.fmean(step[name] for step in steps if name in step)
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
    now = time.perf_counter()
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
    for index, query in enumerate(rollout.episodes.queries[:32]):
        response = codec.response_text(rollout.truncated[index].tolist())
        row = {"stage": stage, "global_step": update, "query": query.text, "response": response}
        on_main(run.append, "samples.jsonl", row | {"score": rollout.scores[index], "kl": rollout.kl[index]})
        if index < 3:
            say(f"  {query.text[-60:]!r} -> {response!r}")


def restore_base(args: Args, inputs: Inputs) -> None:
    """A copy of this script may move its reference, which is the base model. An evaluation needs it as it was."""
    if digest_of(inputs.base) != inputs.digests["base_model"]:
        inputs.base = load_language_model(args, args.base_model)


@torch.no_grad()
def held_out_results(args: Args, inputs: Inputs, models: Models) -> tuple[Rollout, Row]:
    """Always with the same queries and random draws, and with the KL from the model that the run started with."""
    _, uniforms = draw(args.seed, "evaluation", range(args.eval_episodes), inputs.held_out, args.response_length)
    queries = list(islice(cycle(inputs.held_out), args.eval_episodes))
    rollout = replace(models, reference=inputs.base).respond(args, inputs.codec, queries, uniforms)
    results = describe(inputs.codec, rollout, inputs.judge)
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
        measure = functools.partial(held_out_results, self.args, self.inputs, self.models)
        save = functools.partial(save_policy, self.args, self.inputs.codec, self.models.policy)
        if self.inputs.held_out:
            evaluate_and_keep_best(self.run.folder, self.stage["step"], measure, save, self.run.wandb)

    def start_update(self) -> None:
        self.run.start_step(self.stage)
        self.started = time.perf_counter()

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
    """The args.json of the run in --output-dir, if there is one. A run never overwrites another."""
    folder = Path(args.output_dir)
    record = read_json(folder / "args.json")
    is_taken = record or any((folder / name).exists() for name in (*LOGS, "labels.jsonl", "policy", "reward_model"))
    require(not is_taken or (record and args.resume), f"{folder} holds a run. Pass --resume, or another --output-dir.")
    return record


def require_same(now: Row, before: Row, alternative: Row) -> None:
    """Each value must be what a stopped run had, or its `alternative` spelling."""
    changed = {
        name: before[name] for name in now if now[name] not in (before.get(name, now[name]), alternative.get(name))
    }
    require(not changed, f"cannot resume, because the run had other values of these: {changed}.")


def parse_args(argv: list[str], settings: type[Args] = Args) -> Args:
    """Parse twice: for the preset or the run to resume, then on top of that, so that explicit flags win."""
    first = tyro.cli(settings, args=[word for word in argv if word not in ("-h", "--help")])
    first.output_dir = first.output_dir or on_main(str, f"runs/{first.task}-{datetime.now():%Y%m%d-%H%M%S-%f}")
    record = on_main(run_to_resume, first)
    preset = record.get("preset", first.preset).replace("auto", "paper" if device().type == "cuda" else "small")
    own = inspect.get_annotations(settings) if settings is not Args else {}  # these defaults beat the preset's
    values = {name: value for name, value in preset_settings(first.task, preset).items() if name not in own}
    defaults = validated(settings, record | record.get("paths", {}) or values)
    args = validated(settings, vars(tyro.cli(settings, args=argv, default=defaults)) | {"preset": preset})
    args.output_dir = first.output_dir
    say(f"Preset {preset}, task {args.task}, seed {args.seed}, base model {args.base_model}.")
    if record:
        require_same(
            {name: vars(args)[name] for name in vars(args) if name not in FREE_ON_RESUME.split()},
            vars(defaults),
            record,
        )
    else:
        explicit = re.findall(r" __(?:no_)?(\w+)", " ".join(["", *argv]).replace("-", "_"))
        args.open_settings = frozenset(vars(args)).difference(explicit, own, ["task"])
    settle_args(args)
    return args


def set_up_process(args: Args) -> None:
    """Refuse a launch that would give other results, or take days, in silence."""
    is_joined = int(os.environ.get("WORLD_SIZE", 1)) == accelerator().num_processes
    require(is_joined, "several processes were started but did not join one group. On CPUs, set ACCELERATE_USE_CPU=1.")
    is_usable = torch.cuda.is_available() or not torch.cuda.device_count()
    require(is_usable, "torch cannot use this machine's GPU. Update its driver, or set CUDA_VISIBLE_DEVICES=''.")
    torch.set_num_threads(args.threads or torch.get_num_threads())
    torch.set_float32_matmul_precision("high" if device().type == "cuda" else "highest")  # TF32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it is no faster, and takes a second to plan each new length
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def train(args: Args, algorithm: Callable[..., Row], undo: ExitStack) -> Row | None:
    """Load the inputs, and run `algorithm` in the run's folder. Returns the summary."""
    summary = on_main(read_json, Path(args.output_dir, "summary.json"))
    if summary:
        say("This run has already finished.")
        return summary
    record = on_main(run_to_resume, args)
    if record and record["format_version"] != FORMAT_VERSION:
        from rlhf_tools.runs.migration.migrate import migrate

        record = migrate(args, globals())  # it reads the old data with this script's functions
    inputs = load_inputs(args)
    inputs.digests.update(stage=STAGE, algorithm=algorithm.__name__, mixed_precision=accelerator().mixed_precision)
    require_same(inputs.digests, record.get("digests", {}), {})
    if HAS_TOOLS:
        from rlhf_tools.runs.rehearsal import rehearse

        save = functools.partial(save_reward_model, args, inputs.codec, RewardModel(inputs.base.body, rng(0, "")))
        rows = rehearse(inputs, save, args.response_length, args.dry_run)  # what would fail at the end fails now
        args.micro_batch_size = args.micro_batch_size or rows
    if args.dry_run:
        say(pprint.pformat(vars(args)))
        return None

    run = Run(args, inputs, undo)
    if args.track:
        on_main(run.start_wandb)
    if HAS_TOOLS:
        from rlhf_tools.runs.records import recorded

        undo.enter_context(recorded(run.folder, inputs, __file__, algorithm, run.wandb))  # code, curves and findings
    undo.callback(run.save)  # so that no exception loses a finished step
    with suppress(ValueError):  # only the main thread gets signals
        for number in signal.SIGINT, signal.SIGTERM:
            undo.callback(signal.signal, number, signal.signal(number, run.interrupt))
    seed_torch(args.seed)
    summary = algorithm(args, inputs, run)
    on_main(write_json, run.folder / "summary.json", summary)  # last, because it marks the run as finished
    say(f"\nThe models and logs are in {run.folder}.")
    return summary


def main(argv: list[str] | None = None, settings: type[Args] = Args, algorithm: Any = None) -> Row | None:
    """Given `argv`, returns the summary. Another file can bring `settings`, and an `algorithm` for `experiment`."""
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        with blame("this run", ()), ExitStack() as undo:
            is_sharded = parse_flag_from_env("ACCELERATE_USE_FSDP") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
            require(not is_sharded, "FSDP and DeepSpeed are not supported. For a large model, use --lora-rank.")
            if HAS_TOOLS:
                from rlhf_tools.speed.process import tuned

                undo.enter_context(tuned(words, accelerator.cache_clear))  # and then puts back what a run changes
            args = parse_args(words, settings)
            set_up_process(args)
            summary = train(args, algorithm or experiment, undo)
    except UserError as error:
        say(f"Error: {error}", sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    return None if argv is None else summary


if __name__ == "__main__":
    main()
    accelerator().end_training()  # only after success: it would wait for a process that has failed
