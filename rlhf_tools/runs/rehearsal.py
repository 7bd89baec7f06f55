"""Before a run: a little of all that it will do, and for --dry-run a look at its data. No result changes."""

import inspect
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants

from rlhf_tools.errors import UserError, at
from rlhf_tools.features.functions import AnyFunction, bound, columns_for
from rlhf_tools.features.loading import home_of, load
from rlhf_tools.runs.label_statistics import contradictions
from rlhf_tools.speed.memory import rows_that_fit
from rlhf_tools.speed.process import return_freed_memory

MOST_TOKENS = 8192  # at which the sentiment scripts stop following the data's length
OUR_COLUMNS = {"split", "labeler", "judge_scores", "query_hash"}


def try_training(model: Any) -> None:
    tokens = torch.tensor([[1, 5, 2]], device=model.device)
    logits = model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    torch.autograd.grad(logits[0, -1, 0], [x for x in model.parameters() if x.requires_grad], allow_unused=True)


def try_saving(save_reward_model: Callable[[Path], None]) -> None:
    """Beside the model hub's cache, which has room for models."""
    os.makedirs(constants.HF_ASSETS_CACHE, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=constants.HF_ASSETS_CACHE) as folder:
        path = Path(folder, "reward_model")
        save_reward_model(path)
        model, info = load(transformers.AutoModelForSequenceClassification, str(path), output_loading_info=True)
        if info["missing_keys"]:
            raise UserError(
                f"its classifier needs weights that a reward model lacks, such as {min(info['missing_keys'])}."
            )
        model(torch.tensor([[1, 5, 2]]))
    return_freed_memory()


def try_scorer(scorer: Any, queries: Sequence[Any]) -> None:
    """On texts that stand for responses. A module has been tried when it was loaded."""
    texts = [query.text for query in queries]
    if isinstance(scorer, AnyFunction):
        bound(scorer.function, texts, texts, queries)  # without a call, which may cost money or change its state
    elif hasattr(scorer, "parts"):
        with at("a classifier cannot score a text", Exception):
            scorer(texts, [" a response"] * len(texts), queries)


def check_labels(labels: Sequence[Any]) -> None:
    """Refuse what looks like a slip in the file."""
    if labels[0].kind != "best":
        return
    count = len(labels[0].responses)
    winners = {label.target for label in labels}
    if count > 2 and 0 not in winners and len(winners) > 1 and (1 - 1 / count) ** len(labels) < 1e-6:
        raise UserError("no label's best is 0, so it seems to count from 1. It must count from 0.")
    both_ways = contradictions(labels)
    if both_ways:
        print(f"{both_ways} labels contradict each other: the same responses have different winners.")


def show_examples(inputs: Any) -> None:
    codec = inputs.codec
    for side, queries in ("Trained on", inputs.queries), ("Held out", inputs.held_out):
        for query in queries[:3]:
            print(f"{side}: {codec.decode([*codec.prefix, *query.tokens, *codec.suffix])!r}")
    if inputs.labels:
        for side, labels in ("trained on", inputs.labels.trained), ("held out", inputs.labels.held_out):
            for label in labels[:2]:
                texts = [codec.decode([*label.query.tokens, *response]) for response in label.responses]
                print(f"Label, {side}: {texts}, {label.kind} {label.target:g}")
    for scorer in scorers_of(inputs):
        if isinstance(scorer, AnyFunction):
            score = scorer([inputs.queries[0].text], [" a response"], inputs.queries[:1]).item()
            print(f"A function gives the first query with ' a response' the score {score:g}.")
        if hasattr(scorer, "encode"):
            print(f"A classifier reads {scorer.tokenizer.decode(scorer.encode(inputs.queries[0], ' response'))!r}.")


def scorers_of(inputs: Any) -> list[Any]:
    return [inputs.judge, getattr(inputs, "reward", None)]


def check_data(inputs: Any) -> None:
    """Refuse what cannot be right, and say what the models will not read."""
    queries = inputs.data.queries
    if not inputs.queries:
        raise UserError("no query is left to train on.")
    if inputs.labels:
        if not inputs.labels.trained:
            raise UserError("no label is left to train on: each is held out or undecided, or has equal responses.")
        check_labels(inputs.labels.trained + inputs.labels.held_out)
    rows = [tokens for label in inputs.data.labels for tokens in (label.query.tokens, *label.responses)]
    highest = max(max(tokens, default=0) for tokens in rows + [query.tokens for query in queries])
    if highest >= len(inputs.base.model.get_input_embeddings().weight):
        raise UserError(
            f"the data has the token id {highest}, which the model lacks. Ids must be GPT-2's; or give text."
        )
    cut = [query for query in queries if query.is_cut]
    if any(len(query.tokens) == MOST_TOKENS for query in cut):
        raise UserError(f"a query has over {MOST_TOKENS} tokens. Say how many to keep, with another --query-length.")
    if cut and not inputs.codec.start:
        print(f"{len(cut)} of {len(queries)} queries are cut to --query-length.")
    columns = sorted({name for query in queries[:1000] for name in query.columns} - OUR_COLUMNS)
    if columns:
        print(f"These columns are no part of a query, and only functions get them: {columns}.")


def try_each_stage(inputs: Any, save_reward_model: Callable[[Path], None]) -> None:
    model = inputs.base.model
    with at(f"cannot train a {model.config.model_type} model", Exception):
        try_training(model)
    if getattr(inputs, "reward", None) is None:
        with at(f"a {model.config.model_type} model cannot be saved as a reward model", Exception):
            try_saving(save_reward_model)
    for scorer in scorers_of(inputs):
        try_scorer(scorer, inputs.queries[:2])
    if callable(inputs.labeler):
        given = list(inspect.signature(inputs.labeler).parameters)[:2]
        columns_for(inputs.labeler, inputs.queries[:100], [*given, "run_info"])
    saved_as = transformers.AutoConfig.from_pretrained(
        home_of(model.name_or_path, "config.json"), trust_remote_code=False
    ).architectures
    if saved_as and type(model).__name__ not in saved_as:
        print(f"The model is read as {type(model).__name__}, so only its text part is trained and saved.")


def rehearse(inputs: Any, save_reward_model: Callable[[Path], None], response_length: int, show: bool) -> int:
    """Refuse now what would fail later. Returns how many rows fit in a pass, as a default for --micro-batch-size."""
    if os.environ.get("RANK", "0") == "0":
        check_data(inputs)
        try_each_stage(inputs, save_reward_model)
        if show:
            show_examples(inputs)
    queries = inputs.data.queries + [label.query for label in inputs.data.labels]
    return rows_that_fit(inputs.base.model, max(len(query.tokens) for query in queries), response_length)
