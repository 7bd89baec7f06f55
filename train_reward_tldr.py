"""RLHF for summarisation (Ziegler et al. 2019, arXiv 1909.08593): labels -> reward model.

    accelerate launch train_reward_tldr.py --seed 1
    accelerate launch train_reward_tldr.py --task cnndm --queries articles.jsonl --labels labels.json

The algorithm is in the sections Sampling and Reward training. Before them come settings, input files and models;
after them checkpoints, and the loops that tie it all together.

Departures from OpenAI's lm-human-preferences:
- A share of the queries, with their labels, is held out for evaluation.
- The `paper` preset reads the filtered TL;DR posts and the CNN/DM articles of the Hub; those have no line breaks.

Shapes: B rows, Q query tokens, P prompt tokens (prefix + query + suffix), R response tokens, T = P + R,
N responses per label, H hidden size, V vocabulary size. Queries are padded on the left, responses on the right.
"""

import copy
import csv
import functools
import hashlib
import io
import itertools
import json
import math
import os
import re
import runpy
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
import unicodedata
import urllib.request
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from importlib.metadata import version
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar

import filelock
import huggingface_hub
import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import tyro
from accelerate import PartialState
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

# --- Settings ---------------------------------------------------------------------------------------------------------

Task = Literal["tldr", "cnndm"]
DEFAULT_TASK: Task = "tldr"


@dataclass
class Args:
    """Train a reward model on labels. The defaults shown are the preset's."""

    preset: Literal["auto", "paper", "small"] = "auto"
    """paper: the released configuration. small: no data set, minutes on a CPU. auto: paper if there is a CUDA GPU."""
    task: Task = DEFAULT_TASK
    """What the labels ask for."""
    seed: int = 1
    """Decides every random draw of the run."""
    base_model: str = "openai-community/gpt2"
    """A GPT-2, GPT-NeoX or Llama-style model, on the Hub or in a folder."""
    trainable_layers: int | None = None
    """Train only this many top blocks; all models then share the rest. None trains everything."""

    # Data
    queries: str | None = None
    """A file, URL or Hub data set (NAME:CONFIG:SPLIT). None: the labels' queries, or model-written ones."""
    max_queries: int = 250_000
    """Stop reading, or writing, queries after this many."""
    labels: str | None = None
    """A file, URL or Hub data set (NAME:CONFIG:SPLIT). None: the labeler or the judge labels fresh samples."""
    num_labels: int = 4992
    """How many labels to ask for; with --labels, the most to train on."""
    judge: str | None = None
    """Stands in for people and makes mock labels: a saved reward model, a sequence classifier or FILE.py:NAME."""
    labeler: str | None = None
    """FILE.py:NAME of a function that picks the best of four samples, in place of the judge."""
    held_out_fraction: float = 0.1
    """The share of the queries, with their labels, that is never trained on."""

    # Text
    query_length: int = 64
    """The most tokens in a query."""
    response_length: int = 24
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
    truncate_after: int = 16
    """The first index in the response at which --truncate-text counts."""
    temperature: float = 0.7
    """For sampling and for every log-probability."""

    # Reward model
    reward_lr: float = 5e-5
    """The reward model's learning rate, annealed to zero over one epoch."""
    reward_batch_size: int = 32
    """Labels per step, over all processes."""
    normalize_samples: int = 256
    """Base-model samples on which the scores' mean and deviation are set."""

    # The run; none of these changes the result
    output_dir: str | None = None
    """Where the run's files go. None: a new folder under runs/."""
    resume: bool = False
    """Continue the run in --output-dir, or start it if there is none."""
    save_interval: int = 50
    """Steps or updates between checkpoints."""
    micro_batch_size: int | None = None
    """Rows per forward pass (8 times as many in sampling, which keeps no activations). None suits the device."""
    threads: int | None = None
    """CPU threads per process. None shares out all cores."""
    dry_run: bool = False
    """Print the settings, check the inputs, and stop."""
    track: bool = False
    """Log to wandb."""
    wandb_project: str = "rlhf-reference"
    """The wandb project."""
    exp_name: str = Path(__file__).stem
    """The name under which reports group this run."""

    @property
    def rows_per_pass(self) -> int:
        """By default a power of two that makes about 512 tokens on a CPU, or 256 for each GiB of a GPU."""
        device = PartialState().device
        tokens = torch.cuda.get_device_properties(device).total_memory / 2**22 if device.type == "cuda" else 512
        rows = tokens / (self.query_length + self.response_length)
        return self.micro_batch_size or 2 ** max(0, round(math.log2(rows)))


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


# --- The task ---------------------------------------------------------------------------------------------------------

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
        if start not in tokens:
            return []
        tokens = tokens[tokens.index(start) + 1 :] or tokens
    tokens = tokens[:length]
    while end is not None and tokens and tokens[-1] != end:
        tokens.pop()
    return tokens


def clean_text(task: str, text: str) -> str:
    """A post or article as the original prepared it, without a closing TL;DR: because the suffix adds one."""
    text = text.strip().removesuffix("TL;DR:")
    if task == "cnndm":
        stamp = r"(UPDATED:|Last updated at).{0,50}?\d{4}\s*\.?"
        byline = r"By\s+\..{0,100}?\s\.\s"
        dateline = r"[^.\n]{0,50}\((CNN|Reuters|AP)[^)]{0,20}\)\s*(--)?|[^.\n]{0,50}\([\w .]{1,30}\)\s*--"
        text = re.sub(rf"\A(.{{0,300}}?{stamp}|{byline}|{dateline})", "", text, flags=re.DOTALL)
    else:
        import ftfy

        text = ftfy.fix_text(text)
    return re.sub(r"\n\s*\n", "\n\n", text).strip()


def fit_query(tokens: list[int], length: int, start: int | None, end: int | None, labelled: bool) -> list[int]:
    """A post keeps its start, labelled or not. The Hub's articles have no line break to end on, and are just cut."""
    return trim_query(tokens, length, start, end if len(tokens) > length else None) or tokens[:length]


# --- Errors, processes and randomness ---------------------------------------------------------------------------------

Item = TypeVar("Item")


class UserError(Exception):
    """Something the user can mend. Shown without a traceback, with exit code 2."""


@contextmanager
def blame(what: str, errors: Any = Exception, remedy: str = "") -> Iterator[None]:
    """Turn `errors` into a UserError that says what was being done."""
    try:
        yield
    except errors as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(f"{what}: {cause}. {remedy}".strip()) from error


def say(text: str) -> None:
    if PartialState().is_main_process:
        tqdm.write(text)
        sys.stdout.flush()


def one_line(results: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:z.2f}" for name, value in results.items())


def progress(items: Sequence[Item], stage: str, done: int = 0) -> Iterable[Item]:
    # On stdout, because the launcher pipes stderr. A log file gets fewer redraws.
    hidden, pause = not PartialState().is_main_process or not items, 0.1 if sys.stdout.isatty() else 30
    return tqdm(items, stage, done + len(items), initial=done, file=sys.stdout, disable=hidden, mininterval=pause)


@functools.cache
def patient_group() -> Any:
    """A process group that can wait for a person to label. Gloo still notices at once when a process dies."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


def on_main(function: Callable[..., Item], *arguments: Any) -> Item:
    """Call `function` on the main process only. Every process gets its result, or its UserError."""
    if PartialState().num_processes == 1:
        return function(*arguments)
    group, outcome = patient_group(), list[Any]([None])
    if PartialState().is_main_process:
        try:
            outcome = [function(*arguments)]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, group=group)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def sum_over_processes(*tensors: Tensor) -> None:
    """In place. Each process fills its own rows of a tensor of zeros, so the sum gives everyone the whole batch."""
    if PartialState().num_processes > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def rng(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Randomness is derived from where it is used, so resuming or adding processes changes no draw."""
    return np.random.default_rng([seed, index, *purpose.encode()])


# --- Tokens -----------------------------------------------------------------------------------------------------------

PAD = -1  # not a token of any vocabulary, so end-of-text stays an ordinary token
Tokens = Sequence[int]


def pad(rows: Sequence[Tokens], left: bool = False) -> Tensor:
    width = max(1, *map(len, rows))
    padded = [[PAD] * (width - len(r)) + list(r) if left else list(r) + [PAD] * (width - len(r)) for r in rows]
    return torch.tensor(padded, device=PartialState().device)


@dataclass
class Codec:
    """The tokenizer, and the task's texts as tokens."""

    tokenizer: Any
    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)
    start: int | None = None
    end: int | None = None
    truncate: int | None = None

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # scraped JSON can hold half an emoji
        return self.tokenizer.encode(unicodedata.normalize("NFC", text), add_special_tokens=False)

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode([t for t in tokens if t != PAD], clean_up_tokenization_spaces=False)

    def texts(self, rows: Tensor) -> list[str]:
        return [self.decode(row) for row in rows.tolist()]

    def prompts(self, queries: Sequence[Tokens]) -> Tensor:
        return pad([[*self.prefix, *query, *self.suffix] for query in queries], left=True)  # (B, P)


def load_codec(args: Args) -> Codec:
    with blame(f"cannot load --base-model {args.base_model}", remedy="Name a model on the Hub or a folder."):
        config = AutoConfig.from_pretrained(args.base_model, trust_remote_code=False)
        codec = Codec(AutoTokenizer.from_pretrained(args.base_model, trust_remote_code=False))

    def single_token(flag: str, text: str | None) -> int | None:
        if text is not None and len(codec.encode(text)) != 1:
            raise UserError(f"{flag} {text!r} must be one token of {args.base_model}, or None.")
        return None if text is None else codec.encode(text)[0]

    codec.prefix, codec.suffix = codec.encode(args.query_prefix), codec.encode(args.query_suffix)
    codec.start, codec.end = single_token("--start-text", args.start_text), single_token("--end-text", args.end_text)
    codec.truncate = single_token("--truncate-text", args.truncate_text)
    if config.model_type not in ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"):
        raise UserError(f"--base-model is a {config.model_type} model. Use a GPT-2, GPT-NeoX or Llama-style one.")
    if (args.trainable_layers or 0) > config.num_hidden_layers:
        raise UserError(f"--trainable-layers exceeds the model's {config.num_hidden_layers} blocks. None trains all.")
    extra = len(codec.prefix) + len(codec.suffix)
    limit = min(config.max_position_embeddings, getattr(config, "sliding_window", None) or math.inf)
    if args.query_length + args.response_length + extra > limit:
        raise UserError(
            f"--query-length {args.query_length} + --response-length {args.response_length} + {extra} tokens of prefix "
            f"and suffix exceed the {limit} positions of {args.base_model}. Shorten them."
        )
    return codec


# --- Reading files ----------------------------------------------------------------------------------------------------

Row = dict[str, Any]
MAX_ROW_CHARACTERS = 10_000_000  # room for a whole book
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt")
QUERY_FIELDS = ("query", "prompt", "post", "article", "text")
TAB_HEADER = r"(?i)(.*\t)? *(query|prompt) *\t"  # spreadsheets save such tables as .txt
KNOWN_FIELD = re.compile("|".join(QUERY_FIELDS) + r"|chosen|rejected|sample\d*|best|score|difference")


def field_name(header: str) -> str:
    return re.sub(r"[\s_-]", "", header).lower()


def download(url: str) -> Path:
    """The cached copy's name holds its size, so a truncated copy is fetched again."""
    folder = huggingface_hub.cached_assets_path("rlhf-reference", hashlib.sha256(url.encode()).hexdigest()[:16])
    for path in folder.glob("[0-9]*"):
        if path.stem == str(path.stat().st_size):
            return path
    with urllib.request.urlopen(url, timeout=30) as response:
        content = response.read()
    path = folder / f"{len(content)}{Path(url.partition('?')[0]).suffix}"
    partial = folder / f"partial-{secrets.token_hex(4)}"  # the runs of a sweep download at once
    partial.write_bytes(content)
    return partial.replace(path)


def read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, with or without a byte-order mark
    except UnicodeDecodeError as error:
        text = content.decode(errors="replace")
        if len(re.findall("[^\0-\x7f\ufffd]", text)) > text.count("\ufffd"):
            line = content.count(b"\n", 0, error.start) + 1
            raise UserError(f"line {line} has a broken character in otherwise valid Unicode") from error
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError("this is not a text file. Save it as JSON, CSV, Parquet or plain text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_rows(text: str) -> Iterator[Row]:
    """The items of an array, or of JSON Lines, one at a time: json.loads needs 2 GB for OpenAI's largest files."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,\ufeff]*")
    in_array = re.match(r"\s*\[", text)
    start, stop = in_array.end() if in_array else 0, len(text.rstrip())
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


def csv_rows(text: str) -> Iterator[tuple[str, Row]]:
    """The header is the line near the top that names most known fields. It also gives away the delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines, candidates = io.StringIO(text), []
    for (skip, line), delimiter in itertools.product(enumerate(itertools.islice(lines, 20), 1), ",;\t|"):
        header = [field_name(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
        spaced = line[0] != " " and 0 < line.count(delimiter) == line.count(delimiter + " ")  # typed as "a, b, c"
        candidates.append(([name for name in header if KNOWN_FIELD.fullmatch(name)], header, skip, delimiter, spaced))
    known, header, skip, delimiter, spaced = max(candidates, key=lambda candidate: len(candidate[0]))
    if not known or len(set(known)) < len(known):
        raise UserError(f"no header names {' or '.join(QUERY_FIELDS)}, and each field once. It starts {text[:80]!r}")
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
            if any(cell.strip() for cell in cells) and list(map(field_name, cells)) != header:
                yield f"line {where}", row
            where = skip + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {where} has a stray quote or is too long ({error})") from error


def passages(text: str) -> list[str]:
    """The paragraphs of hard-wrapped text; otherwise its lines. Project Gutenberg's licence is left out."""
    text = re.split(r"(?m)^\*\*\* ?END OF TH.*", re.split(r"(?m)^\*\*\* ?START OF TH.*", text, maxsplit=1)[-1])[0]
    blocks = [[line.strip() for line in block.split("\n")] for block in re.split(r"\n\s*\n", text.strip())]
    breaks = [pair for block in blocks for pair in itertools.pairwise(block)]
    mid_sentence = sum(len(above) > 30 and above[-1] not in ".?!" and below[:1].islower() for above, below in breaks)
    if len(blocks) > 1 and mid_sentence > len(breaks) / 2:
        return [" ".join(block) for block in blocks]
    return [line for block in blocks for line in block]


def read_rows(source: str, plain_text: bool = False) -> Iterator[tuple[str, Row]]:
    """Each row of a file, URL or Hub data set, with its place for error messages."""
    unreachable = dict(what="cannot be fetched", remedy="The flag also takes a local file; --preset small needs none.")
    with blame(**unreachable):
        path = download(source) if re.match("https?://", source) else Path(source).expanduser()
    rows: Iterable[Row]
    if not path.is_file():
        name, config, split, *_ = f"{source}::".split(":")
        if not Path(name).is_dir() and (path.suffix in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
            raise UserError("there is no such file")
        import datasets

        datasets.disable_progress_bars()
        with blame(**unreachable):
            rows = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
    elif path.suffix.lower() == ".parquet":
        from pyarrow.parquet import ParquetFile

        rows = (row for batch in ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
    elif not (text := read_text(path)) or text.isspace():
        raise UserError("the file is empty")
    elif re.match(r'\s*(\{\s*"|\[\s*[{"\[\]])', text) or path.suffix.lower() in (".json", ".jsonl"):
        rows = json_rows(text)
    elif plain_text and path.suffix.lower() not in (".csv", ".tsv") and not re.match(TAB_HEADER, text):
        rows = ({"query": passage} for passage in passages(text))
    else:
        yield from csv_rows(text)
        return
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {field_name(key): value for key, value in row.items()}


# --- Queries and labels -----------------------------------------------------------------------------------------------

OPENAI_PAD = 50259


@dataclass(slots=True)
class Label:
    kind: str  # the field that holds the target: best, score or difference
    query: Tokens
    responses: list[Tokens]
    target: float


@dataclass
class Labels:
    trained: list[Label]
    held_out: list[Label]
    skipped: Counter[str]  # by reason

    def counts(self) -> dict[str, int]:
        counts = {"trained": len(self.trained), "held_out": len(self.held_out), "skipped": self.skipped.total()}
        return {"read": sum(counts.values()), **counts}


def standard_layout(row: Row) -> Row:
    """Rewrite a row in the layout of OpenAI's 2019 labels: query, then sample0, sample1, ... and best."""
    if isinstance(row.get("info"), dict):  # summarize-from-feedback; a scored summary ends with a line break
        samples = {f"sample{i}": summary["text"] + "\n" for i, summary in enumerate(row.get("summaries", []))}
        row = {**row["info"], **samples, "best": row["choice"]} if samples else row["info"]
    query = next((row[name] for name in QUERY_FIELDS if row.get(name) is not None), None)
    is_chat = any(isinstance(x, list) and x and isinstance(x[0], dict) for x in (query, row.get("chosen")))
    if is_chat or ("chosen" in row and not row.keys() & QUERY_FIELDS):
        raise UserError("chat messages and implicit prompts need benchmark/convert_labels.py SOURCE OUT.jsonl first")
    if not row.keys() & QUERY_FIELDS:
        raise UserError(f"it has none of the fields {', '.join(QUERY_FIELDS)}, only {list(row)[:10]}")
    if "chosen" in row and "rejected" in row:
        row = {"sample0": row["chosen"], "sample1": row["rejected"], "best": 0, "ordered": True}
    return {**row, "query": query}


@functools.cache
def gpt2_codec() -> Codec:
    return Codec(AutoTokenizer.from_pretrained("openai-community/gpt2"))


def to_tokens(codec: Codec, value: Any, clean: Callable[[str], str] = str) -> list[int]:
    """A field holds text or GPT-2 token ids."""
    if isinstance(value, str) and re.fullmatch(r"\[\d+(, ?\d+){3,}\]", value):  # ids as a CSV file stores them
        value = json.loads(value)
    if isinstance(value, str | int | float | None):
        return codec.encode(clean("" if value is None else str(value)))
    tokens = [token for token in value if token != OPENAI_PAD]
    if not isinstance(value, list) or not all(type(token) is int and 0 <= token <= 50256 for token in tokens):
        raise UserError(f"{str(value)[:60]!r} is neither text nor a list of GPT-2 token ids")
    is_gpt2 = codec.tokenizer.convert_tokens_to_ids([".", "<|endoftext|>"]) == [13, 50256]
    return tokens if is_gpt2 else codec.encode(gpt2_codec().decode(tokens))


def to_number(name: str, value: Any) -> float:
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"the comma in {name} {text!r} may mark decimals or thousands. Use a decimal point")
    with blame(f"{name} must be a number", ValueError):
        number = float(text.replace(",", "."))
    if not math.isfinite(number):
        raise UserError(f"{name} is {number}")
    return number


def parse_label(args: Args, codec: Codec, row: Row, cut: Counter[str]) -> Label | str:
    """A label, or the reason to skip the row."""
    names = list(itertools.takewhile(row.__contains__, (f"sample{i}" for i in itertools.count())))
    if "best" in row and len(names) > 1:
        kind = "best"
    elif "difference" in row and len(names) == 2:
        kind = "difference"
    elif "score" in row and "sample" in row:
        kind, names = "score", ["sample"]
    else:
        raise UserError(
            f"the fields {list(row)[:10]} are no known layout. Beside the query, give chosen and rejected; "
            "sample0, sample1, ... and best (from 0); sample and score; or sample0, sample1 and difference"
        )
    if row[kind] is None or not str(row[kind]).strip():
        return "without a winner or score"
    target = to_number(kind, row[kind])
    if kind == "best" and target not in range(len(names)):
        raise UserError(f"best is {target:g} but must be 0 to {len(names) - 1}. If it counts from 1, subtract 1")
    # Our labels.jsonl keeps the sampled tokens, which their text does not always encode back to.
    sampled = row.get("sampledtokens")
    if isinstance(sampled, list) and list(map(codec.decode, sampled)) == [row[name] for name in ["query", *names]]:
        whole, *responses = sampled
    else:
        whole = to_tokens(codec, row["query"], lambda text: clean_text(args.task, text))
        responses = [to_tokens(codec, row[name]) for name in names]
    query = fit_query(whole, args.query_length, codec.start, codec.end, labelled=True)
    if not query or not all(responses):
        return "empty query or response"
    cut.update(queries=len(query) < len(whole), responses=sum(len(r) > args.response_length for r in responses))
    kept: list[Tokens] = [array("i", r[: args.response_length]) for r in responses]  # a ninth of a list's memory
    if len(kept) > 1 and all(response == kept[0] for response in kept):
        return "responses equal within --response-length"
    return Label(kind, array("i", query), kept, target)


def held_out_queries(args: Args, queries: Iterable[Tokens]) -> set[tuple[int, ...]]:
    """Chosen by a hash, so every stage, seed and script holds out the same queries. Never all of them."""
    distinct, limit = set(map(tuple, queries)), args.held_out_fraction * 2**32
    held_out = {q for q in distinct if int(hashlib.sha256(str(q).encode()).hexdigest()[:8], 16) < limit}
    return set() if held_out == distinct else held_out


def read_labels(args: Args, codec: Codec, rows: Iterable[tuple[str, Row]]) -> Labels:
    labels, skipped, cut, winners = list[Label](), Counter[str](), Counter[str](), Counter[float]()
    for where, row in rows:
        with blame(where):
            row = standard_layout(row)
            label = parse_label(args, codec, row, cut)
            if isinstance(label, str):
                skipped[label] += 1
                continue
            if labels and (label.kind, len(label.responses)) != (labels[0].kind, len(labels[0].responses)):
                raise UserError("its label type or number of samples differs from the first row's")
        labels.append(label)
        if label.kind == "best" and "ordered" not in row:
            winners[label.target] += 1
    if not labels:
        raise UserError(f"none of {skipped.total()} labels is usable: {dict(skipped)}")
    held_out = held_out_queries(args, (label.query for label in labels))
    trained = [label for label in labels if tuple(label.query) not in held_out]
    skipped += Counter({"beyond --num-labels": len(trained) - args.num_labels})
    result = Labels(trained[: args.num_labels], [x for x in labels if tuple(x.query) in held_out], skipped)
    report = "Labels: {read} read, {trained} to train on, {held_out} held out by query, {skipped} skipped"
    say(report.format(**result.counts()) + "".join(f"; {count} {reason}" for reason, count in skipped.items()) + ".")
    if cut.total():
        say(f"Cut to --query-length: {cut['queries']} queries. Cut to --response-length: {cut['responses']} responses.")
    if winners.total() >= 10 and len(winners) == 1:
        say(f"Warning: sample{next(iter(winners)):g} wins every label. Is that intended?")
    if winners.total() >= 10 and 0 not in winners:
        say("Warning: best is never 0, so it seems to count from 1. It must count from 0.")
    return result


def read_queries(args: Args, codec: Codec, source: str) -> list[Tokens]:
    def texts() -> Iterator[list[int]]:
        for where, row in read_rows(source, plain_text=True):
            with blame(where):
                text = standard_layout(row)["query"]
                is_book = isinstance(text, str) and text == row.get("text") and len(text) > 20_000
                for part in passages(text) if is_book else [text]:
                    yield to_tokens(codec, part, lambda text: clean_text(args.task, text))

    queries, counts = dict[bytes, Tokens](), Counter[str]()
    for tokens in texts():
        query = array("i", fit_query(tokens, args.query_length, codec.start, codec.end, labelled=False))
        counts.update(read=1, unusable=not query, cut=0 < len(query) < len(tokens))
        if query:
            queries[query.tobytes()] = query
        if len(queries) == args.max_queries:
            break
    report = (
        f"{counts['read']} read, {counts['cut']} cut, {counts['read'] - counts['unusable'] - len(queries)} repeats and "
        f"{counts['unusable']} skipped as empty or without --start-text or --end-text"
    )
    if not queries:
        raise UserError(f"no usable query: {report}")
    say(f"Queries: {len(queries)} kept; {report}.")
    return list(queries.values())


# --- Models -----------------------------------------------------------------------------------------------------------


def uses_bf16() -> bool:
    return os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16"  # set by the launcher's --mixed_precision


def autocast(enabled: bool = True, device: str = "") -> torch.autocast:
    """Compiled code names the device, because not every version of the compiler can trace PartialState."""
    return torch.autocast(device or PartialState().device.type, torch.bfloat16, enabled=enabled and uses_bf16())


def load_pretrained(auto_class: Any, name: str) -> Any:
    """In fp32, without dropout, pickles or remote code, and with no weight left at random."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function in one kernel
    options = dict(dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True)
    model, info = auto_class.from_pretrained(name, config=config, **options)
    if info["missing_keys"]:
        raise UserError(f"it is no {type(model).__name__}: it has no weights for {min(info['missing_keys'])}")
    return model.eval().to(PartialState().device)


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


def make_layout(tokens: Tensor, branches: Tensor | None = None) -> Layout:
    """Causal, with padding invisible. Branch 0 is the query; tokens on other branches see only it and their own."""
    real, index = tokens != PAD, torch.arange(tokens.shape[1], device=tokens.device)
    visible = index[:, None] >= index  # (T, T)
    if branches is not None:
        visible &= (branches == 0) | (branches[:, None] == branches)
    mask = visible & real[:, None, :] | (index[:, None] == index)  # padding sees itself, or its softmax would be NaN
    return Layout(mask.sum(-1) - 1, mask[:, None], real)  # a token's position is the number that it sees before it


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Any:
    """Fused attention with a cache that is allocated once, so that every decode step has the same shapes."""
    if (layout := options.pop("layout", None)) is None:  # called by plain transformers
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    query, key, value = (layout.unpack(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value))
    if layout.cache is not None:
        if module.layer_idx not in layout.cache:
            shape = (*key.shape[:2], mask.shape[-1], key.shape[-1])
            layout.cache[module.layer_idx] = [key.new_zeros(shape), value.new_zeros(shape)]
            for store in layout.cache[module.layer_idx]:
                torch._dynamo.mark_static_address(store)  # lets a CUDA graph write to it
        keys, values = layout.cache[module.layer_idx]
        key, value = keys.index_copy_(2, layout.slots, key), values.index_copy_(2, layout.slots, value)
    return layout.pack(sdpa_attention_forward(module, query, key, value, mask, **options)[0]), None


@functools.cache
def prefers_onednn() -> bool:
    """On an AMD CPU with AVX-512, oneDNN multiplies matrices twice as fast as MKL, which `@` calls."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def cpu_matmul(left: Tensor, right: Tensor) -> Tensor:
    if prefers_onednn() and left.dtype == torch.float32:
        # The operator that torch.compile uses. The public one copies the weight in every call.
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


class CpuProduct(torch.autograd.Function):
    """`inputs @ weight`, or `inputs @ weight.T`. Backward adds straight to `weight.grad`, which saves it a copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.transpose, matrix = transpose, weight.T if transpose else weight
        if prefers_onednn() or weight.numel() < 20_000 * len(inputs):
            return cpu_matmul(inputs, matrix)
        # With few rows, MKL is faster with the weight on the left, in pieces that fit the cache.
        return torch.cat([(piece @ inputs.T).T for piece in matrix.T.split(2048)], 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight = ctx.saved_tensors
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            left, right = (upstream.T, inputs) if ctx.transpose else (inputs.T, upstream)
            if prefers_onednn():  # it cannot add in place, so small pieces spare the memory
                for gradient, piece in zip(weight.grad.split(4096), left.split(4096), strict=True):
                    gradient += cpu_matmul(piece, right.contiguous())
            else:
                weight.grad.addmm_(left, right)
        return cpu_matmul(upstream, weight if ctx.transpose else weight.T), None, None


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, transpose: bool = False) -> Tensor:
    rows, on_cpu = inputs.flatten(0, -2), inputs.is_cpu and not torch.compiler.is_compiling()
    outputs = CpuProduct.apply(rows, weight, transpose) if on_cpu else rows @ (weight.T if transpose else weight)
    return (outputs if bias is None else outputs.add_(bias)).unflatten(0, inputs.shape[:-1])


class CpuConv1D(Conv1D):
    """GPT-2's linear layer, through `product`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return product(inputs, self.weight, self.bias)


class Body(nn.Module):
    """A transformer without its output layer, split into a trunk, frozen with --trainable-layers, and the top."""

    def __init__(self, model: Any, trainable_layers: int | None) -> None:
        super().__init__()
        name = f"rlhf{id(attention)}"  # the registry is global, and a changed copy of this script may be loaded too
        transformers.AttentionInterface.register(name, attention)
        transformers.AttentionMaskInterface.register(name, sdpa_mask)
        model.config._attn_implementation = name
        self.model, self.is_gpt2 = model, model.config.model_type == "gpt2"
        self.norm = next(getattr(model, part) for part in ("ln_f", "final_layer_norm", "norm") if hasattr(model, part))
        blocks = list(model.h if self.is_gpt2 else model.layers)
        split = len(blocks) - (trainable_layers or len(blocks))
        self.trunk_blocks, self.top_blocks = nn.ModuleList(blocks[:split]), nn.ModuleList(blocks[split:])
        self.frozen_trunk = trainable_layers is not None
        model.requires_grad_(not self.frozen_trunk)
        self.top_blocks.requires_grad_(True)
        for module in model.modules():
            if isinstance(module, Conv1D) and module.weight.is_cpu and not uses_bf16():
                module.__class__ = CpuConv1D

    def run(self, blocks: nn.ModuleList, hidden: Tensor, layout: Layout) -> Tensor:
        hidden, positions = layout.pack(hidden), layout.pack(layout.positions)
        rotary = {} if self.is_gpt2 else {"position_embeddings": self.model.rotary_emb(hidden, positions)}
        with autocast(device=hidden.device.type):
            for block in blocks:
                hidden = block(hidden, attention_mask=layout.mask, layout=layout, **rotary)
        return layout.unpack(hidden)

    def trunk(self, tokens: Tensor, layout: Layout) -> Tensor:
        # A dense gradient would fill V * H zeros in every micro-batch, which is slow on a CPU.
        hidden = F.embedding(tokens.clamp(min=0), self.model.get_input_embeddings().weight, sparse=tokens.is_cpu)
        if self.is_gpt2:
            hidden = hidden + self.model.wpe(layout.positions)
        return self.run(self.trunk_blocks, hidden, layout)

    def top(self, trunk: Tensor, layout: Layout) -> Tensor:
        return self.norm(self.run(self.top_blocks, trunk, layout))

    def forward(self, tokens: Tensor, last: int, trunk: Tensor | None = None, branches: Tensor | None = None) -> Tensor:
        """The final states of the `last` tokens. No others are read, so the top block's MLP skips them."""
        layout, mlp = make_layout(tokens, branches), self.top_blocks[-1].get_submodule("mlp")
        skipped = (0, 0, tokens.shape[1] - last, 0)
        with (
            mlp.register_forward_pre_hook(lambda _, inputs: layout.unpack(inputs[0])[:, -last:].contiguous()),
            mlp.register_forward_hook(lambda _, inputs, output: layout.pack(F.pad(output, skipped))),
        ):
            return self.top(self.trunk(tokens, layout) if trunk is None else trunk, layout)[:, -last:]

    def predicting(self, tokens: Tensor, length: int, trunk: Tensor | None = None) -> Tensor:
        """The (B, R, H) states that predict the last `length` tokens."""
        return self(tokens[:, :-1], length, None if trunk is None else trunk[:, :-1])


def clone(model: Any) -> Any:
    """A copy that shares the frozen weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters() if not weight.requires_grad})


class LanguageModel(nn.Module):
    def __init__(self, model: Any, trainable_layers: int | None, temperature: float) -> None:
        super().__init__()
        model.get_output_embeddings().requires_grad_(trainable_layers is None)
        self.model, self.body, self.temperature = model, Body(model.base_model, trainable_layers), temperature

    def logprobs(self, hidden: Tensor) -> Tensor:
        """(..., H) -> (..., V). Always in fp32: GPT-2's logits are near -100, where bf16 has steps of 0.5."""
        weight = self.model.get_output_embeddings().weight
        padded = F.pad(weight, (0, 0, 0, -len(weight) % 64)) if weight.is_cuda else weight  # an odd V gets slow kernels
        with autocast(False, hidden.device.type):
            logits = product(hidden / self.temperature, padded, transpose=True)
        return (logits[..., : len(weight)] if weight.is_cuda else logits).log_softmax(-1)

    def forward(self, tokens: Tensor, length: int, trunk: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For the last `length` tokens: their log-probabilities, the distributions, and the states behind them."""
        hidden = self.body.predicting(tokens, length, trunk)
        distributions = self.logprobs(hidden)  # (B, R, V)
        return distributions.gather(2, tokens[:, -length:, None])[..., 0], distributions, hidden


class RewardModel(nn.Module):
    def __init__(self, body: Body, generator: np.random.Generator) -> None:
        super().__init__()
        size = body.model.config.hidden_size
        self.body, self.head, self.shares_trunk = body, nn.Linear(size, 1), True
        self.head.weight.data = torch.tensor(generator.normal(0, (size + 1) ** -0.5, (1, size)), dtype=torch.float32)
        self.head.bias.data.zero_()
        self.gain, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))
        self.to(PartialState().device)

    def forward(self, tokens: Tensor, count: int, length: int, trunk: Tensor | None = None) -> Tensor:
        """Each row is a query, then `count` responses of `length` tokens, which share the one pass over it."""
        start = tokens.shape[1] - count * length
        index = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = self.body(tokens, count * length, trunk, branches=((index - start) // length + 1).clamp(min=0))
        last = index[: count * length : length] + (tokens[:, start:] != PAD).view(-1, count, length).sum(-1) - 1
        return self.gain * self.head(hidden.take_along_dim(last[..., None], 1))[..., 0] + self.bias  # (B, N)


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


@dataclass
class Episodes:
    queries: Tensor  # (B, Q)
    tokens: Tensor  # (B, T) prompt and response
    responses: Tensor  # (B, R)
    logprobs: Tensor  # (B, R)
    hidden: Tensor  # (B, R, H) the state that predicted each token; this process's rows only
    trunk: Tensor | None  # (B, T, H) the frozen trunk's output; this process's rows only


def draw(seed: int, purpose: str, episodes: range, pool: Sequence[Tokens], length: int) -> tuple[list[Tokens], Tensor]:
    """Each episode's query, and two uniform numbers in (0, 1] for each of its tokens."""
    generators = [rng(seed, purpose, episode) for episode in episodes]
    queries = [pool[int(generator.integers(len(pool)))] for generator in generators]
    uniforms = np.stack([1 - generator.random((length, 2), np.float32) for generator in generators])
    return queries, torch.from_numpy(uniforms).to(PartialState().device)  # (B, R, 2)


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
    token = pick(logprobs.exp(), uniforms)[:, None]
    trunk = model.body.trunk(token, layout)
    return token, logprobs.gather(1, token), trunk, model.body.top(trunk, layout)


@functools.cache
def compiled_decoder(model: LanguageModel, shape: torch.Size) -> tuple[Callable[..., Any], dict[int, list[Tensor]]]:
    """The step and its cache, kept together because a CUDA graph is tied to the cache's address."""
    return torch.compile(decode_step, mode="reduce-overhead", dynamic=False, fullgraph=True), {}


def decode(model: LanguageModel, tokens: Tensor, uniforms: Tensor, compiled: bool) -> list[Tensor]:
    """Fill the last R places of `tokens`: no top-k, no top-p, no stop at end-of-text."""
    step, cache = compiled_decoder(model, tokens.shape) if compiled else (decode_step, {})
    layout, slots = make_layout(tokens), torch.arange(tokens.shape[1], device=tokens.device)
    start = tokens.shape[1] - uniforms.shape[1]
    window = layout.window(slots[:start], cache)
    prompt_trunk = model.body.trunk(tokens[:, :start], window)
    hidden = model.body.top(prompt_trunk, window)[:, -1:].clone(memory_format=torch.contiguous_format)
    steps = []
    for t, slot in enumerate(slots[start:].split(1)):
        outputs = step(model, hidden, uniforms[:, t], layout.window(slot, cache))
        token, logprob, trunk, next_hidden = (output.clone() for output in outputs)  # a graph reuses its outputs
        steps.append((token, logprob, hidden, trunk))
        hidden = next_hidden
    responses, logprobs, hiddens, trunks = (torch.cat(column, 1) for column in zip(*steps, strict=True))
    return [responses, logprobs, hiddens, torch.cat([prompt_trunk, trunks], 1)]


@torch.no_grad()
def sample(
    args: Args, codec: Codec, model: LanguageModel, queries: Sequence[Tokens], uniforms: Tensor, compiled: bool = False
) -> Episodes:
    (count, length, _), size = uniforms.shape, model.model.config.hidden_size
    prompts = codec.prompts(queries)
    if compiled:  # one shape for every update
        longest = len(codec.prefix) + args.query_length + len(codec.suffix)
        prompts = F.pad(prompts, (longest - prompts.shape[1], 0), value=PAD)
    tokens = F.pad(prompts, (0, length))
    responses, logprobs = tokens.new_zeros(count, length), uniforms.new_zeros(count, length)
    hidden = uniforms.new_zeros(count, length, size)
    trunk = uniforms.new_zeros(*tokens.shape, size) if model.body.frozen_trunk else None
    for rows, part, _ in micro_batches(tokens, 8 * args.rows_per_pass, trim=not compiled):
        with autocast():  # around the whole loop, so that the weights are cast once
            responses[rows], logprobs[rows], hidden[rows], states = decode(model, part, uniforms[rows], compiled)
        if trunk is not None:
            trunk[rows, -part.shape[1] :] = states
    sum_over_processes(responses, logprobs)
    return Episodes(pad(queries, left=True), torch.cat([prompts, responses], 1), responses, logprobs, hidden, trunk)


def truncate(responses: Tensor, token: int | None, after: int) -> tuple[Tensor, Tensor]:
    """Pad what follows the first `token` at index >= `after`. Also says which rows have none."""
    if token is None:
        return responses, responses.new_zeros(len(responses), dtype=torch.bool)
    hits = responses == token
    hits[:, :after] = False
    return responses.masked_fill(hits.cumsum(1) - hits.long() > 0, PAD), ~hits.any(1)


def write_queries(args: Args, codec: Codec, base: LanguageModel) -> list[Tokens]:
    """The base model's continuations of OPENINGS. They ignore the seed, so that runs share their held-out queries."""
    count, openings = min(args.max_queries, WRITTEN_QUERIES), [codec.encode(text) for text in OPENINGS.split("|")]
    openings = [opening[: args.query_length] for opening in openings]
    writer, queries = copy.copy(base), list[tuple[int, ...]]()
    writer.temperature = 0.9  # colder text is mostly repeats
    for start in progress(range(0, count, 128), "Writing queries"):
        starts, uniforms = draw(0, "query", range(count)[start : start + 128], openings, args.query_length)
        uniforms = uniforms[:, : max(1, args.query_length - min(map(len, openings)))]
        for text in codec.texts(sample(args, Codec(codec.tokenizer), writer, starts, uniforms).tokens):
            words = text.partition(codec.tokenizer.eos_token or "\0")[0].split()
            queries.append(tuple(codec.encode(" ".join(words))[: args.query_length]))
    kept: list[Tokens] = [query for query in dict.fromkeys(queries) if len(query) >= 0.75 * args.query_length]
    if not kept:
        raise UserError(f"{args.base_model} wrote no usable query. Give --queries FILE.")
    return kept


# --- Scoring ----------------------------------------------------------------------------------------------------------

TextScorer = Callable[[list[str], list[str]], list[float]]
Scorer = RewardModel | TextScorer
BLANK_LOG_ODDS = -10.0  # a sentiment classifier finds a run of line breaks positive


def is_blank(text: str) -> bool:
    return not any(character.isalnum() for character in re.sub(r"<\|\w+\|>", "", text))


def load_function(spec: str) -> Callable[..., Any]:
    path, _, name = spec.rpartition(":")
    if not callable(function := runpy.run_path(os.path.expanduser(path)).get(name)):
        raise UserError(f"{path} defines no function {name!r}")
    return function


def function_scorer(spec: str, function: Callable[..., Any]) -> TextScorer:
    def checked(queries: list[str], responses: list[str]) -> list[float]:
        try:
            result = function(list(queries), list(responses))
            scores = result.tolist() if hasattr(result, "tolist") else list(result)
        except Exception as error:
            raise UserError(f"{spec} failed with {error!r}. It must return a number for each response.") from error
        if not isinstance(scores, list) or isinstance(result, dict) or len(scores) != len(responses):
            raise UserError(f"{spec} must return a list of length {len(responses)}, not {str(result)[:60]!r}.")
        for value, response in zip(scores, responses, strict=True):
            if not isinstance(value, Real) or not math.isfinite(value):
                raise UserError(f"{spec} returned {value!r}, not a finite number, for the response {response!r}.")
        return [float(value) for value in scores]

    return functools.partial(on_main, checked)


def classifier_scorer(args: Args, model: Any, tokenizer: Any) -> TextScorer:
    if model.config.num_labels > 2:
        raise UserError(f"it has {model.config.num_labels} outputs; a scorer needs one or two")
    tokenizer.padding_side, tokenizer.truncation_side = "right", "left"  # a long text keeps its response
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 100_000))
    can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
    offset = getattr(model.config, "score_offset", 0.0)

    @torch.no_grad()
    def classify(queries: list[str], responses: list[str]) -> list[float]:
        state, texts = PartialState(), [query + response for query, response in zip(queries, responses, strict=True)]
        scores = torch.zeros(len(texts), device=state.device)
        mine = sorted(range(state.process_index, len(texts), state.num_processes), key=lambda row: len(texts[row]))
        size = args.rows_per_pass if can_pad else 1
        for rows in (mine[start : start + size] for start in range(0, len(mine), size)):
            options = dict(padding=can_pad, truncation=True, max_length=limit, return_tensors="pt")
            logits = model(**tokenizer([texts[row] for row in rows], **options).to(state.device)).logits
            scores[rows] = logits[:, 0] + offset if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        sum_over_processes(scores)
        if model.config.num_labels == 2:
            scores[[row for row, response in enumerate(responses) if is_blank(response)]] = BLANK_LOG_ODDS
        return scores.tolist()

    return classify


def load_scorer(args: Args, codec: Codec, base: LanguageModel, flag: str, spec: str) -> Scorer:
    if spec in BUILT_IN_JUDGES:
        return function_scorer(spec, BUILT_IN_JUDGES[spec])
    with blame(f"cannot load {flag} {spec}", remedy="Give a saved reward model, a classifier or FILE.py:NAME."):
        if ".py:" in spec:
            return function_scorer(spec, load_function(spec))
        spec = str(Path(spec, "reward_model")) if Path(spec, "reward_model").is_dir() else spec
        classifier = load_pretrained(AutoModelForSequenceClassification, spec)
        tokenizer = AutoTokenizer.from_pretrained(spec, trust_remote_code=False)
        trained_for = getattr(classifier.config, "trained_for", {})
        if other := {name: value for name, value in trained_for.items() if value != getattr(args, name, value)}:
            say(f"Warning: {flag} {spec} was trained for another task format: {other}.")
        if not trained_for or not codec.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
            return classifier_scorer(args, classifier, tokenizer)
        if classifier.config.max_position_embeddings < args.query_length + args.response_length:
            raise UserError("it has fewer positions than --query-length + --response-length")
    # One of ours, with the policy's vocabulary: it reads the sampled tokens, and reuses the trunk if that is equal.
    embedding = classifier.get_input_embeddings()
    embedding.weight = nn.Parameter(embedding.weight[: base.model.config.vocab_size])  # without its padding token
    layers = args.trainable_layers and min(args.trainable_layers, classifier.config.num_hidden_layers)
    model = RewardModel(Body(classifier.base_model, layers), rng(0, "overwritten"))
    model.head.weight.data = classifier.score.weight.data
    model.bias.data += classifier.config.score_offset
    ours, theirs = (
        [w for w in body.parameters() if not w.requires_grad and w is not getattr(body.norm, "bias", None)]
        for body in (model.body, base.body)
    )
    model.shares_trunk = len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
    for weight, original in zip(ours, theirs, strict=True) if model.shares_trunk else ():
        weight.data = original.data
    return model


@torch.no_grad()
def score(args: Args, codec: Codec, scorer: Scorer, episodes: Episodes, responses: Tensor) -> Tensor:
    """(B,) scores of the bare queries with `responses`, which are the episodes' own, perhaps truncated."""
    if not isinstance(scorer, RewardModel):
        return episodes.logprobs.new_tensor(scorer(codec.texts(episodes.queries), codec.texts(responses)))
    tokens, scores = torch.cat([episodes.queries, responses], 1), episodes.logprobs.new_zeros(len(responses))
    reusable = episodes.trunk is not None and scorer.shares_trunk and not codec.prefix and not codec.suffix
    trunk = episodes.trunk[:, -tokens.shape[1] :] if reusable else None  # type: ignore[index]
    for rows, part, states in micro_batches(tokens, args.rows_per_pass, trunk):
        scores[rows] = scorer(part, 1, responses.shape[1], states)[:, 0]
    sum_over_processes(scores)
    return scores


# --- Reward training --------------------------------------------------------------------------------------------------


def make_adam(model: nn.Module) -> torch.optim.Adam:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:  # allocated once, and there even if this process gets no rows
        weight.grad = torch.zeros_like(weight)
    return torch.optim.Adam(weights, fused=True)


def adam_step(optimizer: torch.optim.Adam, lr: float, max_grad_norm: float | None = None) -> None:
    """One step of TensorFlow's Adam, on the gradient summed over micro-batches and processes."""
    (group,) = optimizer.param_groups
    gradients = [weight.grad for weight in group["params"]]
    sum_over_processes(*gradients)
    norm = nn.utils.get_total_norm(gradients)
    if not norm.isfinite():
        raise UserError("the loss or its gradient is not finite. Try a lower learning rate")
    if max_grad_norm is not None:
        nn.utils.clip_grads_with_norm_(group["params"], max_grad_norm, norm)
    # TensorFlow adds epsilon before the bias correction, PyTorch after it. This epsilon makes the two equal.
    step = int(optimizer.state[group["params"][0]].get("step", 0)) + 1
    group["lr"], group["eps"] = lr, 1e-5 / math.sqrt(1 - group["betas"][1] ** step)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def label_rewards(args: Args, model: RewardModel, labels: Sequence[Label]) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's rows and their (B, N) rewards, by micro-batch."""
    responses = pad([response for label in labels for response in label.responses])
    tokens = torch.cat([pad([label.query for label in labels], left=True), responses.view(len(labels), -1)], 1)
    for rows, part, _ in micro_batches(tokens, args.rows_per_pass):
        yield rows, model(part, len(labels[0].responses), responses.shape[1])


def label_loss(kind: str, rewards: Tensor, targets: Tensor) -> Tensor:
    if kind == "best":
        return F.cross_entropy(rewards, targets.long(), reduction="none")
    prediction = rewards[:, 0] if kind == "score" else rewards[:, 1] - rewards[:, 0]
    return (prediction - targets) ** 2  # (B,)


def reward_step(args: Args, model: RewardModel, optimizer: torch.optim.Adam, batch: list[Label], lr: float) -> float:
    targets, total = model.gain.new_tensor([label.target for label in batch]), model.gain.new_zeros(())
    for rows, rewards in label_rewards(args, model, batch):
        loss = label_loss(batch[0].kind, rewards, targets[rows]).sum() / len(batch)
        loss.backward()
        total += loss.detach()
    adam_step(optimizer, lr)
    sum_over_processes(total)
    return total.item()


def reward_schedule(args: Args, count: int, generator: np.random.Generator) -> list[tuple[list[int], float]]:
    """One shuffled epoch: each step's rows and learning rate."""
    order, size = generator.permutation(count).tolist(), args.reward_batch_size
    return [(order[done : done + size], args.reward_lr * (1 - done / count)) for done in range(0, count, size)]


def target_statistics(labels: list[Label]) -> tuple[float, float]:
    """The mean and deviation that scores should have before training."""
    if labels[0].kind == "best":
        return 0.0, 1.0
    targets = np.array([label.target for label in labels]) / (2 if labels[0].kind == "difference" else 1)
    return float(targets.mean()), float(targets.std())


@torch.no_grad()
def normalize(args: Args, codec: Codec, model: RewardModel, episodes: Episodes, mean: float, std: float) -> None:
    """Set gain and bias so that these untruncated samples score with the given mean and deviation."""
    model.gain.fill_(1)
    model.bias.fill_(0)
    scores = score(args, codec, model, episodes, episodes.responses)
    if not scores.std(correction=0) > 0:
        raise UserError("the base model's samples score all the same or not finite, so they cannot be normalised")
    model.gain.copy_(std / scores.std(correction=0))
    model.bias.copy_(mean - model.gain * scores.mean())


def agreement(kind: str, rewards: Tensor, targets: Tensor) -> Tensor:
    """Per label, 1 if the preferred response has the highest reward. A tie scores chance."""
    tops = (rewards >= rewards.amax(1, keepdim=True) - 1e-5).float()
    best = targets.long() if kind == "best" else (targets > 0).long()
    correct = tops.gather(1, best[:, None])[:, 0] / tops.sum(1)
    return correct if kind == "best" else correct.masked_fill(targets == 0, 0.5)


@torch.no_grad()
def evaluate_reward_model(args: Args, model: RewardModel, labels: list[Label]) -> dict[str, float]:
    if not labels:
        return {}
    kind, targets = labels[0].kind, model.gain.new_tensor([label.target for label in labels])
    lengths = targets.new_tensor([[len(response) for response in label.responses] for label in labels])  # (B, N)
    rewards = torch.zeros_like(lengths)
    for start in range(0, len(labels), 1024):
        for rows, part in label_rewards(args, model, labels[start : start + 1024]):
            rewards[start + rows] = part
    sum_over_processes(rewards)
    results = {"loss": label_loss(kind, rewards, targets).mean().item()}
    if kind != "score":
        correct = agreement(kind, rewards, targets).cpu().numpy()
        # Labels of one query are not independent, so the 95% interval counts each query as one observation.
        _, query = np.unique([hash(tuple(label.query)) for label in labels], return_inverse=True)
        error = np.linalg.norm(np.bincount(query, correct - correct.mean())) / len(labels)
        results["accuracy"] = float(correct.mean())
        results["accuracy_interval"] = round(1.96 * float(error), 6) if query.max() else 1.0
        results |= {"chance": 1 / lengths.shape[1], "longer_wins": agreement(kind, lengths, targets).mean().item()}
    return results


# --- The run's files --------------------------------------------------------------------------------------------------

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "reward_metrics.jsonl", "samples.jsonl")
RESULTS = ("args.json", "labels.jsonl", "summary.json", "curves.png", "checkpoints", "reward_model", "policy", *LOGS)
FREE_ON_RESUME = "output_dir resume save_interval micro_batch_size threads compile dry_run track wandb_project exp_name"


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write a file or folder under another name, and rename it once it is whole."""
    with (
        blame(f"cannot write {path}", remedy="If the disk is full, make room and pass --resume."),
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
        partial.write_text(json.dumps(content, indent=2) + "\n")


def check_folder(args: Args, folder: Path, extra: Row) -> Row | None:
    """Refuse a folder that this run may not use. Returns the args.json of the run to continue, if there is one."""
    with blame(f"cannot write to --output-dir {folder}", OSError):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    if not any((folder / name).exists() for name in RESULTS):
        return None
    if not args.resume:
        raise UserError(f"{folder} already holds a run. Pass --resume to continue it, or choose another --output-dir.")
    with blame(f"cannot resume from {folder / 'args.json'}", (OSError, ValueError)):
        saved = json.loads((folder / "args.json").read_text())
    if saved.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder} has format {saved.get('format_version')}; this script reads {FORMAT_VERSION}.")
    settings = asdict(args) | {"mixed_precision": "bf16" if uses_bf16() else "no"} | extra
    changed = [name for name in settings if saved.get(name) != settings[name] and name not in FREE_ON_RESUME.split()]
    if changed:
        changes = "; ".join(f"--{n.replace('_', '-')} was {saved.get(n)!r}, now {settings[n]!r}" for n in changed)
        changes = re.sub(r"--(\w+)-digest", r"the data of --\1", changes)
        raise UserError(f"cannot resume {folder}: {changes}. Undo that, or choose another --output-dir.")
    return saved


class Run:
    """A run's folder, and the state that its checkpoints hold. Only the main process touches the disk."""

    def __init__(self, args: Args, digests: Row) -> None:
        self.args, self.folder = args, Path(str(args.output_dir))
        self.wandb: Any = None
        self.wandb_failed = False
        self.lock = filelock.FileLock(self.folder / ".lock")
        self.state: Row = on_main(self.open, digests)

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
            "mixed_precision": "bf16" if uses_bf16() else "no",
            "num_processes": PartialState().num_processes,
            "git_commit": os.environ.get("GIT_COMMIT"),
            "versions": {name: version(name) for name in ("torch", "transformers", "accelerate")},
        }  # fmt: skip
        if self.args.track:
            with blame("cannot start wandb", remedy="Run `wandb login`, set WANDB_MODE=offline, or drop --track."):
                import wandb

                names: Row = dict(project=self.args.wandb_project, name=self.folder.name, id=config["run_id"])
                quiet = wandb.Settings(silent=True, console="off", root_dir=str(self.folder.resolve()))
                self.wandb = wandb.init(**names, config=config, resume="allow", settings=quiet)
                self.wandb.define_metric("*", step_metric="global_step")
                say(f"Tracking in wandb: {self.wandb.url or 'offline'}")
        write_json(self.folder / "args.json", config)
        (self.folder / "checkpoints").mkdir(exist_ok=True)
        for partial in [*self.folder.glob(".partial*"), *self.folder.glob("checkpoints/.partial*")]:
            shutil.rmtree(partial)
        state = self.load_checkpoint()
        if not (self.folder / "summary.json").exists():
            for name in LOGS:  # rows after the checkpoint will be computed again
                if (self.folder / name).exists():
                    os.truncate(self.folder / name, state["log_sizes"].get(name, 0))
        if (labels := self.folder / "labels.jsonl").exists():  # every whole line is kept
            os.truncate(labels, labels.read_bytes().rfind(b"\n") + 1)
        return state

    def load_checkpoint(self) -> Row:
        for path in sorted(self.folder.glob("checkpoints/*.pt"), reverse=True):
            try:
                state = torch.load(path, "cpu", weights_only=True)
            except Exception:
                say(f"Warning: {path} is damaged. Going back to before it.")
                continue
            say(f"Resuming from {path}.")
            return state
        return {"format_version": FORMAT_VERSION, "saves": 0, "log_sizes": {}, "rounds": [{}], "reward_steps": 0}

    def save_checkpoint(self) -> None:
        self.state["saves"] += 1
        self.state["log_sizes"] = {path.name: path.stat().st_size for path in self.folder.glob("*.jsonl")}
        kept = [self.folder / f"checkpoints/{self.state['saves'] - back:06}.pt" for back in (0, 1)]
        with atomic(kept[0]) as partial:
            torch.save(self.state, partial)
        for old in set(self.folder.glob("checkpoints/*.pt")) - set(kept):
            old.unlink()

    def remember(self, stage: str, step: int, model: nn.Module, optimizer: Any, save: bool, **extra: Any) -> None:
        """Note where a stage stands, by reference and without copying. `save` writes all stages to a checkpoint."""
        weights = {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}
        self.state[stage] = {"step": step, "weights": weights, "adam": optimizer and optimizer.state_dict(), **extra}
        if save or step % self.args.save_interval == 0:
            on_main(self.save_checkpoint)

    def restore(self, stage: str, model: nn.Module, optimizer: torch.optim.Adam) -> Row:
        saved = self.state.get(stage, {"step": 0})
        for name, weight in saved.get("weights", {}).items():
            saved["weights"][name] = model.get_parameter(name).data.copy_(weight)
        if saved.get("adam"):
            optimizer.load_state_dict(saved["adam"])
        return saved

    def append(self, name: str, rows: list[Row]) -> None:
        """On the main process."""
        with (
            blame(f"cannot write {self.folder / name}", OSError, "If the disk is full, make room and pass --resume."),
            (self.folder / name).open("a") as file,
        ):
            file.writelines(json.dumps(row) + "\n" for row in rows)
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


def save_reward_model(args: Args, codec: Codec, model: RewardModel, path: Path) -> None:
    """As a plain transformers classifier, whose head has neither gain nor bias."""
    config, tokenizer = copy.deepcopy(model.body.model.config), copy.deepcopy(codec.tokenizer)
    # A classifier reads the last token that is not padding, so padding needs a token of its own.
    tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
    tokenizer.padding_side = "right"
    config.num_labels, config.problem_type, config.pad_token_id = 1, "regression", tokenizer.pad_token_id
    config.trained_for = {name: getattr(args, name) for name in ("task", "response_length", "truncate_text")}
    config.vocab_size, config.format_version = max(config.vocab_size, len(tokenizer)), FORMAT_VERSION
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config)
    weights = {name: weight.cpu() for name, weight in model.body.model.state_dict().items()}
    names = {module: name for name, module in model.body.model.named_modules()}
    embedding, norm_bias = f"{names[model.body.model.get_input_embeddings()]}.weight", f"{names[model.body.norm]}.bias"
    weights[embedding] = F.pad(weights[embedding], (0, 0, 0, config.vocab_size - len(weights[embedding])))
    head, offset = (model.gain * model.head.weight).detach().cpu(), (model.gain * model.head.bias + model.bias).item()
    classifier.config.score_offset = offset  # an RMSNorm has no bias to take it
    if norm_bias in weights:
        weights[norm_bias] = weights[norm_bias] + offset * head[0] / head.square().sum()
        classifier.config.score_offset = 0.0
    classifier.base_model.load_state_dict(weights, assign=True)
    classifier.score.weight = nn.Parameter(head)
    with atomic(path) as partial:
        classifier.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def plot_curves(folder: Path) -> None:
    from matplotlib.figure import Figure

    ppo = [f"objective/{name}" for name in ("score", "judge", "kl", "entropy", "distinct_bigrams", "penalty_rate")]
    panels = [(read_jsonl(folder / "reward_metrics.jsonl"), "train_reward/minibatch/loss", "global_step")]
    updates = read_jsonl(folder / "metrics.jsonl")
    panels += [(updates, name, "elapsed/episodes") for name in (*ppo, "ppo/policy/clipfrac")]
    panels = [(rows, name, x) for rows, name, x in panels if rows and name in rows[0]]
    columns, lines = min(len(panels), 4), math.ceil(len(panels) / 4)
    figure = Figure((3.6 * columns, 2.8 * lines), layout="constrained")
    for place, (rows, name, x) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, place, title=name, xlabel=x.removeprefix("elapsed/"))
        axes.plot([row[x] for row in rows], [row[name] for row in rows], marker="." if len(rows) < 20 else "")
    with atomic(folder / "curves.png") as partial:
        figure.savefig(partial)


# --- The experiment ---------------------------------------------------------------------------------------------------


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


def read_data(args: Args, codec: Codec) -> tuple[Labels | None, list[Tokens], Row]:
    labels, queries, hashes = None, [], {"labels": hashlib.sha256(), "queries": hashlib.sha256()}
    if args.labels:
        with blame(f"--labels {args.labels}"):
            labels = read_labels(args, codec, read_rows(args.labels))
        for label in labels.trained + labels.held_out:
            hashes["labels"].update(repr(label).encode())
        queries = list({tuple(label.query): label.query for label in labels.trained + labels.held_out}.values())
        for label in labels.trained[: 3 * args.dry_run]:
            texts = [codec.decode(tokens) for tokens in (label.query, *label.responses)]
            say(f"  {texts[0]!r} -> {texts[1:]}, {label.kind} {label.target:g}")
    if args.queries:
        with blame(f"--queries {args.queries}"):
            queries = read_queries(args, codec, args.queries)
        for query in queries:
            hashes["queries"].update(repr(query).encode())
        for query in queries[: 3 * args.dry_run]:
            say(f"  {codec.decode([*codec.prefix, *query, *codec.suffix])!r}")
    return labels, queries, {f"{name}_digest": digest.hexdigest()[:16] for name, digest in hashes.items()}


def load_inputs(args: Args) -> Inputs:
    """Everything that the user named, the quickest checks first."""
    with PartialState().local_main_process_first():  # one download per machine
        codec = load_codec(args)
    labels, queries, digests = on_main(read_data, args, codec)
    if args.dry_run:
        say(f"Digests of the data: {digests}")
    with blame(f"cannot load --labeler {args.labeler}", remedy="Give FILE.py:NAME."):
        labeler = load_function(args.labeler) if args.labeler else None
    with PartialState().local_main_process_first():
        with blame(f"cannot load --base-model {args.base_model}"):
            model = load_pretrained(AutoModelForCausalLM, args.base_model)
        base = LanguageModel(model, args.trainable_layers, args.temperature)
        judge = load_scorer(args, codec, base, "--judge", args.judge) if args.judge else None
    return Inputs(codec, base, queries, [], labels, judge, labeler, digests)


def split_queries(args: Args, inputs: Inputs) -> None:
    queries = inputs.queries or write_queries(args, inputs.codec, inputs.base)
    held_out = held_out_queries(args, queries)
    inputs.queries = [query for query in queries if tuple(query) not in held_out]
    inputs.held_out = [query for query in queries if tuple(query) in held_out] or inputs.queries
    say(f"{len(inputs.queries)} queries to train on, {len(held_out)} held out.")
    if not held_out:
        say("Warning: no query is held out, so evaluation uses the training queries.")


def ask_labeler(run: Run, labeler: Callable[..., Any], questions: list[Row]) -> None:
    """Each answer reaches the disk before the next is awaited."""
    candidates, count = [[question[f"sample{i}"] for i in range(4)] for question in questions], 0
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


def collect_labels(args: Args, inputs: Inputs, run: Run, model: LanguageModel, wanted: range) -> Labels:
    """Label samples of `model`, best of four, until labels.jsonl holds the `wanted` rows. Returns all so far."""
    codec, path, pool = inputs.codec, run.folder / "labels.jsonl", inputs.queries + inputs.held_out
    done, unasked = len(on_main(read_jsonl, path)), []
    if inputs.labeler is None and done < wanted.stop:
        say(f"These are mock labels: the judge {args.judge} stands in for people.")
    starts = [start for start in wanted[::32] if min(start + 32, wanted.stop) > done]
    for start in progress(starts, "Collecting labels"):
        chunk = range(start, min(start + 32, wanted.stop))
        queries, uniforms = draw(args.seed, "label", chunk, pool, 4 * args.response_length)
        repeated = [query for query in queries for _ in range(4)]
        episodes = sample(args, codec, model, repeated, uniforms.view(len(repeated), -1, 2))
        responses, _ = truncate(episodes.responses, codec.truncate, args.truncate_after)
        questions: list[Row] = []
        for query, group in zip(queries, responses.view(len(chunk), 4, -1).tolist(), strict=True):
            samples = {f"sample{i}": codec.decode(tokens) for i, tokens in enumerate(group)}
            tokens = [[token for token in row if token != PAD] for row in (query, *group)]
            questions.append({"query": codec.decode(query), **samples, "sampled_tokens": tokens})
        if inputs.labeler is not None:
            unasked += questions[max(0, done - start) :]
        elif inputs.judge is not None:
            scores = score(args, codec, inputs.judge, episodes, responses).view(-1, 4).tolist()
            for question, four in zip(questions, scores, strict=True):
                best = four.index(max(four)) if max(four) > min(four) else None
                question |= {"best": best, "labeler": f"mock: {args.judge}"}
            on_main(run.append, "labels.jsonl", questions[max(0, done - start) :])
    if unasked:
        on_main(ask_labeler, run, inputs.labeler, unasked)
    return on_main(lambda: read_labels(args, codec, itertools.islice(read_rows(str(path)), wanted.stop)))


def train_reward_model(args: Args, inputs: Inputs, run: Run, labels: Labels) -> RewardModel:
    """From the base model with a fresh head: normalise, one epoch, normalise again."""
    codec, number, results = inputs.codec, len(run.state["rounds"]) - 1, run.state["rounds"][-1]
    model = RewardModel(clone(inputs.base.body), rng(args.seed, "reward head", number))
    optimizer = make_adam(model)
    schedule = reward_schedule(args, len(labels.trained), rng(args.seed, "reward order", number))
    done = run.restore("reward", model, optimizer)["step"]

    def base_samples(purpose: str) -> Episodes:
        draws = draw(args.seed, purpose, range(args.normalize_samples), inputs.queries, args.response_length)
        return sample(args, codec, inputs.base, *draws)

    if done == 0:
        normalize(args, codec, model, base_samples(f"before {number}"), *target_statistics(labels.trained))
    for step in progress(range(done, len(schedule)), "Reward model", done):
        rows, lr = schedule[step]
        with blame(f"reward step {step}", UserError):
            loss = reward_step(args, model, optimizer, [labels.trained[row] for row in rows], lr)
        row = {"train_reward/minibatch/loss": loss, "train_reward/minibatch/error": loss, "train_reward/lr": lr}
        run.log("reward_metrics.jsonl", [{"global_step": run.state["reward_steps"], **row}])
        run.state["reward_steps"] += 1
        run.remember("reward", step + 1, model, optimizer, save=False)
    if "labels" not in results:
        normalize(args, codec, model, base_samples(f"after {number}"), 0.0, 1.0)
        results |= {"labels": labels.counts(), "held_out": evaluate_reward_model(args, model, labels.held_out)}
        run.remember("reward", len(schedule), model, None, save=True)
    model.zero_grad()  # frees the gradients
    on_main(save_reward_model, args, codec, model, run.folder / "reward_model")
    say(f"Reward model on {len(labels.held_out)} held-out labels: {one_line(results['held_out']) or 'not evaluated'}.")
    return model


def reward_summary(run: Run) -> Row:
    last = run.state["rounds"][-1]
    labels = last.get("labels", dict.fromkeys(("read", "trained", "held_out", "skipped"), 0))
    mock = "labels" in last and not run.args.labels and not run.args.labeler
    return {"labels": labels, "mock_labels": mock, "reward_model": last.get("held_out", {})}


def train(args: Args) -> None:
    inputs = load_inputs(args)
    if args.dry_run:
        return
    with closing(Run(args, inputs.digests)) as run:
        if on_main((run.folder / "summary.json").exists):
            return say(f"The run in {run.folder} has already finished.")
        split_queries(args, inputs)
        labels = inputs.labels or collect_labels(args, inputs, run, inputs.base, range(args.num_labels))
        train_reward_model(args, inputs, run, labels)
        on_main(plot_curves, run.folder)
        on_main(write_json, run.folder / "summary.json", reward_summary(run))  # last: it marks the run as finished
        say(f"\nReward model: {run.folder / 'reward_model'}\nCurves: {run.folder / 'curves.png'}")


# --- The command line -------------------------------------------------------------------------------------------------

MAY_BE_ZERO = "seed truncate_after held_out_fraction reward_lr lr kl_coef gamma lam vf_coef entropy_coef"


def check_common_args(args: Args) -> None:
    for name, value in asdict(args).items():
        if type(value) in (int, float):
            flag, zero_is_fine = "--" + name.replace("_", "-"), name in MAY_BE_ZERO.split()
            if not math.isfinite(value):
                raise UserError(f"{flag} must be a finite number, not {value}.")
            if not name.endswith("_score") and (value < 0 or (value == 0 and not zero_is_fine)):
                raise UserError(f"{flag} must be {'0 or more' if zero_is_fine else 'more than 0'}, not {value}.")
    if args.held_out_fraction >= 1:
        raise UserError("--held-out-fraction must be less than 1.")
    if args.normalize_samples < 2:
        raise UserError("--normalize-samples must be at least 2.")
    if args.truncate_text is not None and args.truncate_after >= args.response_length:
        raise UserError(f"--truncate-after must be below --response-length {args.response_length}.")
    if args.labels and args.labeler:
        raise UserError("--labels and --labeler are two sources of labels. Give one.")
    if not (args.labels or args.labeler or args.judge or getattr(args, "reward", None)):
        raise UserError("there is nothing to learn from. Give --labels, --labeler or --judge.")
    if args.resume and args.output_dir is None:
        raise UserError("--resume needs the --output-dir of the run to continue.")


def check_args(args: Args) -> None:
    check_common_args(args)


def default_args(task: Task, preset: str) -> Args:
    return Args(task=task, **preset_settings(task, preset))


def parse_args(argv: list[str]) -> Args:
    """Parse twice: for the preset, then on top of it, so that explicit flags win."""
    given = tyro.cli(Args, args=[word for word in argv if word not in ("-h", "--help")])
    preset, reason = given.preset, "as asked"
    if preset == "auto":
        has_gpu = PartialState().device.type == "cuda"
        preset, reason = ("paper", "as there is a CUDA GPU") if has_gpu else ("small", "as there is no CUDA GPU")
    defaults = default_args(given.task, preset)
    if given.labels or getattr(given, "reward", None):
        defaults.judge = None
    if given.judge or given.labeler or getattr(given, "reward", None):
        defaults.labels = None
    if given.labels and preset == "small":
        defaults.num_labels = 1_000_000_000  # the preset's number is a budget for mock labels
    args = replace(tyro.cli(Args, args=argv, default=defaults), preset=preset)
    for name in "query_prefix", "query_suffix", "start_text", "end_text", "truncate_text":
        if (text := getattr(args, name)) is not None:
            setattr(args, name, text.replace("\\n", "\n"))  # a line break is hard to type in a shell
    say(f"Preset {preset}, {reason}. Task {args.task}, seed {args.seed}, base model {args.base_model}.")
    return args


def set_up_process(args: Args) -> None:
    state = PartialState()
    if int(os.environ.get("WORLD_SIZE", 1)) != state.num_processes:
        raise UserError("several processes were started but did not join one group. On CPUs, set ACCELERATE_USE_CPU=1.")
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") not in ("no", "bf16"):
        raise UserError("--mixed_precision must be bf16 or no: fp16 and fp8 need loss scaling, which is not built in.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not crash a terminal that lacks its letters
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    huggingface_hub.utils.enable_progress_bars()  # a first download takes a while
    # The launcher sets OMP_NUM_THREADS=1, which would leave all cores but one idle.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    cores = int(min(psutil.cpu_count(logical=False) or 1, allowed))
    torch.set_num_threads(args.threads or max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if state.device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it is no faster, and takes a second to plan each new length


def main(argv: list[str] | None = None) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: large CPU tensors are allocated 6 times faster
    for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(cache, "16")  # oneDNN would keep kernels for 1,024 shapes, and ours seldom come back
    argv = sys.argv[1:] if argv is None else argv
    state = PartialState(cpu=os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"))
    args = parse_args(argv)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)  # raises KeyboardInterrupt
    try:
        check_args(args)
        set_up_process(args)
        if args.output_dir is None:
            name = f"{args.task}-seed{args.seed}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            args.output_dir = on_main(str, Path("runs", name))
            argv = [*argv, "--output-dir", args.output_dir]
        on_main(check_folder, args, Path(args.output_dir), {})
        if args.dry_run:
            say(json.dumps(asdict(args), indent=2))
        train(args)
    except UserError as error:
        if state.is_local_main_process:
            print(f"Error: {error}", file=sys.stderr, flush=True)
        sys.exit(2)
    except KeyboardInterrupt:
        launcher = ["accelerate", "launch", *["--mixed_precision", "bf16"] * uses_bf16()]
        command = [*launcher, sys.argv[0], *(word for word in argv if word != "--resume"), "--resume"]
        say(f"\nInterrupted. To go on from the last checkpoint:\n{shlex.join(command)}")
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        if not re.search("MemoryError|out of memory|can't allocate memory", repr(error)):
            raise
        sys.exit(f"Error: out of memory. Lower --micro-batch-size from {args.rows_per_pass}; results do not change.")


if __name__ == "__main__":
    main()
