"""The paper's supervised stage: one epoch on reference summaries, or on plain text. The output is a --base-model.

python benchmark/train_supervised.py posts.jsonl runs/supervised --task tldr
"""

import hashlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from checkout import run_tool

import train_policy_tldr as script
from train_policy_tldr import PAD, UserError, blame

Example = tuple[list[int], list[int]]  # the tokens that are given, and those to predict


def read_examples(args: script.Args, codec: script.Codec, source: str) -> list[Example]:
    """Posts that PPO and evaluate.py hold out are left out here too."""
    pairs, text = [], []
    rows = script.split_books(args, script.source_rows(args, source, prose=True))
    for where, given in script.own_rows(args, codec, rows, hashlib.sha256(), labelled=False):
        with blame(where):
            row = {name.lower(): value for name, value in given.items()}
            post = next((row[name] for name in script.QUERY_FIELDS if row.get(name)), "")
            summary = next((row[name] for name in ("summary", "highlights", "completion") if name in row), None)
            if summary is None:
                text += codec.encode(post + "\n")
                continue
            query = script.make_query(args, codec, post, labelled=False)
            if query and summary.strip():  # on one line, because a line break ends a summary
                target = codec.encode_continuation(f" {' '.join(summary.split())}\n")
                pairs.append((query, target[: args.response_length]))
    if not pairs:
        size = args.query_length + args.response_length
        return [(text[start : start + 1], text[start + 1 : start + size]) for start in range(0, len(text) - 1, size)]
    held_out = script.held_out_queries(args, (query for query, _ in pairs))
    print(f"{len(pairs)} posts with summaries, {len(held_out)} of them held out.")
    return [([*codec.prefix, *query, *codec.suffix], target) for query, target in pairs if tuple(query) not in held_out]


def backward(args: script.Args, model: script.LanguageModel, batch: list[Example]) -> float:
    """The mean loss per predicted token."""
    targets = script.pad([target for _, target in batch])
    tokens, total = torch.cat([script.pad([given for given, _ in batch], left=True), targets], 1), 0.0
    for _, part, _ in script.micro_batches(tokens, args.rows_per_pass):
        logprobs, _, _ = model(part, targets.shape[1])
        loss = -logprobs.sum() / (targets != PAD).sum()
        loss.backward()
        total += loss.item()
    return total


def train_supervised(
    source: str,
    output_dir: Path,
    /,
    task: Literal["tldr", "cnndm"] = "tldr",
    base_model: str = "openai-community/gpt2",
    trainable_layers: int | None = None,
    query_length: int = 500,
    response_length: int = 75,
    held_out_fraction: float = 0.1,
    batch_size: int = 8,
    lr: float = 1e-4,
    seed: int = 1,
    threads: int | None = None,
) -> None:
    """Train on SOURCE, a file, URL or Hub data set, on one process. The flags are those of train_policy_tldr.py."""
    settings: dict[str, Any] = {name: value for name, value in locals().items() if hasattr(script.Args, name)}
    args = replace(script.default_args(task, "small"), **settings)
    script.check_args(args)
    if output_dir.exists():
        raise UserError(f"{output_dir} already exists.")
    with blame(f"cannot write to {output_dir}"):
        output_dir.parent.mkdir(parents=True, exist_ok=True)
    script.set_up_process(args)
    torch.manual_seed(seed)
    codec = script.load_codec(args)
    with blame(source):
        if not (examples := read_examples(args, codec, source)):
            raise UserError("it has no usable text")
    with blame(f"cannot load --base-model {base_model}"):
        pretrained = script.load_pretrained(transformers.AutoModelForCausalLM, base_model)
        model = script.LanguageModel(pretrained, trainable_layers, 1.0)
    model.train()  # the model's own dropout, 0.1 in GPT-2 as in the paper
    optimizer, losses = script.make_adam(model), []
    batches = torch.randperm(len(examples)).split(batch_size)
    for step, rows in enumerate(script.progress(batches, "Supervised")):
        losses.append(backward(args, model, [examples[row] for row in rows]))
        script.adam_step(optimizer, lr * (1 + math.cos(math.pi * step / len(batches))) / 2)
    script.save_policy(args, codec, model, output_dir)
    fifth = max(1, len(losses) // 5)
    print(f"Loss {sum(losses[:fifth]) / fifth:.2f} in the first fifth, {sum(losses[-fifth:]) / fifth:.2f} in the last.")
    print(f"Model: {output_dir}")


if __name__ == "__main__":
    run_tool(train_supervised)
