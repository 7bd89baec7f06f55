"""Earlier and fuller messages than a script gives alone. Nothing here changes a result."""

import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState

from rlhf_tools.errors import OtherLayout, UserError, blame
from rlhf_tools.extras import memory
from rlhf_tools.extras.layouts import wanted_columns
from rlhf_tools.output import say

Row = dict[str, Any]


def check_sizes(settings: Row, config: Any, length: int) -> None:
    blocks = getattr(config, "num_hidden_layers", None)
    if blocks and (settings["trainable_layers"] or 0) > blocks:
        raise UserError(f"--trainable-layers exceeds the model's {blocks} blocks. None trains all.")
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    if 0 < limit < length:
        raise UserError(
            "--query-length {query_length} + --response-length {response_length}, with prefix and suffix, exceed the "
            "{limit} positions of {base_model}. Shorten them.".format(limit=limit, **settings)
        )
    most = memory.most_episodes(config, settings["response_length"], length)
    for name in "batch_size", "eval_episodes", "normalize_samples":
        if settings.get(name, 0) > most:
            flag = f"--{name}".replace("_", "-")
            raise UserError(f"{flag} is above the limit of {most:,} episodes that fit in memory here.")


def on_settings(settings: Row, model: str, length: int, functions: dict[str, Any]) -> int | None:
    """Refuse what cannot work, before anything large is loaded. Returns --micro-batch-size, or a better default."""
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    check_sizes(settings, config, length)
    if settings["output_dir"] and PartialState().is_main_process:
        folder = Path(settings["output_dir"])
        with blame(f"cannot write to --output-dir {folder}", OSError):
            tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    required = [name for name, needed in wanted_columns(functions.values()).items() if needed]
    if required and not settings["queries"]:
        raise UserError(f"a function takes {', '.join(required)}, which must be columns of --queries. Give that.")
    if settings["micro_batch_size"]:
        return settings["micro_batch_size"]
    with suppress(AttributeError, TypeError, ValueError):  # an unusual configuration gets the script's own default
        if PartialState().device.type != "cuda":
            return memory.rows_on_a_cpu(config, settings)
        return memory.rows_that_fit(config, settings, length, memory.memory_size())
    return None


@contextmanager
def offering_the_converter(flag: str, source: str) -> Iterator[None]:
    """Name the flag in an error, and where the converter can help, its command."""
    try:
        with blame(f"{flag} {source}"):
            yield
    except UserError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OtherLayout):
            cause = cause.__cause__
        if cause is None:
            raise
        words = shlex.join([source, "converted.jsonl", *(["--prompts-only"] if flag == "--queries" else [])])
        remedy = f"run `rlhf-convert {words}`, or in a checkout `python benchmark/convert_labels.py {words}`"
        raise UserError(f"{error}\nFor other layouts, {remedy}, and pass {flag} converted.jsonl.") from error


def fitting_flags(settings: Row, longest_query: int, longest_response: int = 0) -> str:
    query, response = max(settings["query_length"], longest_query), max(settings["response_length"], longest_response)
    return f"All would fit in --query-length {query} --response-length {response}."


def on_labels(settings: Row, codec: Any, labels: list[Any], skipped: Counter[str], cut: Counter[str]) -> None:
    if labels and codec is not None:
        codec.example = labels[0].query
    for label in labels[: 3 * settings["dry_run"]]:
        start = codec.decode(label.query)
        texts = [codec.decode([*label.query, *response]).removeprefix(start) for response in label.responses]
        say(f"  {start!r} -> {texts}, {label.kind} {label.target:g}")
    flags = fitting_flags(settings, cut["longest query"], cut["longest response"])
    if not labels and cut["responses"]:
        raise UserError(f"none of {skipped.total()} labels is usable: {dict(skipped)}. {flags}")
    if labels and 2 * max(cut["queries"], cut["responses"] / len(labels[0].responses)) > len(labels) + skipped.total():
        say(f"Warning: most labels are cut, so the reward model sees only a part of them. {flags}")


def on_queries(settings: Row, codec: Any, queries: list[Any], lengths: list[tuple[int, int]]) -> None:
    """`lengths` has each row's, after and before it was cut."""
    codec.example = queries[0]  # for on_classifier
    for query in queries[: 3 * settings["dry_run"]]:
        say(f"  {codec.decode([*codec.prefix, *query, *codec.suffix])!r}")
    if 2 * sum(0 < kept < whole for kept, whole in lengths) > len(lengths) and settings["start_text"] is None:
        flags = fitting_flags(settings, max(whole for _, whole in lengths))
        say(f"Warning: most queries are cut, which leaves {len(queries)} different ones. {flags}")


def on_classifier(flag: str, scorer: Any, codec: Any, settings: Row) -> None:
    config, query = scorer.model.config, getattr(codec, "example", None)
    text = "query" if query is None else codec.query_text(query)
    example = scorer.tokenizer.decode(scorer.encode(text, " response", query))  # which also tries its format
    trained_for = getattr(config, "trained_for", {})
    if other := {name: value for name, value in trained_for.items() if value != settings.get(name, value)}:
        say(f"Warning: {flag} was trained for another task format: {other}.")
    if config.num_labels == 2:
        say(f"{flag} counts the class {config.id2label[1]!r} as good, and {config.id2label[0]!r} as bad.")
    reads_tokens = trained_for and codec.tokenizer.get_vocab().items() <= scorer.tokenizer.get_vocab().items()
    if settings["dry_run"]:
        say(f"{flag} reads the sampled tokens." if reads_tokens else f"{flag} reads {example!r}.")


def on_failure(error: BaseException, rows: int) -> None:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)  # it has no class of its own
    if on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError):
        sys.exit(f"Error: out of memory. Lower --micro-batch-size from {rows}; results do not change.")
