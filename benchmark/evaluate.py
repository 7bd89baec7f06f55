"""Evaluate a run folder or a base model on held-out queries, or let it continue a prompt.

python benchmark/evaluate.py runs/my-run
python benchmark/evaluate.py distilbert/distilgpt2 --task cnndm --queries articles.jsonl
python benchmark/evaluate.py runs/my-run --prompt "The film was"
"""

import itertools
import json
import re
import sys
import time
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from checkout import run_tool

import train_policy_sentiment
import train_policy_tldr
from intervals import mean_interval
from summary_metrics import lead_3, summary_metrics
from train_policy_tldr import Row, UserError, blame


@dataclass
class Options:
    """Settings that are None come from the run, or for a base model from the task's small preset."""

    task: Literal["sentiment", "descriptiveness", "tldr", "cnndm"] | None = None
    """What to prompt for."""
    queries: str | None = None
    """A file, URL or Hub data set. Only its held-out share is used."""
    held_out_fraction: float | None = None
    """That share. Keep it at most the one that the model was trained with."""
    query_length: int | None = None
    """The most tokens in a query."""
    response_length: int | None = None
    """Tokens sampled per response."""
    temperature: float | None = None
    """For sampling."""
    reward: str | None = None
    """What gives the score: a saved reward model, a classifier or FILE.py:NAME."""
    judge: str | None = None
    """What gives the judge's score."""
    base_model: str | None = None
    """The reference for the KL and the win rate."""
    threads: int | None = None
    """CPU threads."""


def resolve(target: str, options: Options) -> tuple[Any, Any, str]:
    """The script for the task, its Args, and the model to evaluate."""
    folder, saved, model = Path(target), {"base_model": target}, target
    if (folder / "args.json").exists():
        saved, model = json.loads((folder / "args.json").read_text()), str(folder / "policy")
        if not (folder / "policy").exists():
            raise UserError(f"{folder} has no policy/: it is a reward run, or unfinished.")
        if (folder / "reward_model").exists():
            saved["reward"] = str(folder / "reward_model")
    given = {name: value for name, value in vars(options).items() if value is not None}
    task = given.get("task", saved.get("task", "sentiment"))
    script: Any = train_policy_tldr if task in ("tldr", "cnndm") else train_policy_sentiment
    if saved.get("task", task) != task:  # another task has its own prompt and data
        saved = {name: saved[name] for name in ("base_model", "reward", "query_length", "response_length")}
    known = {field.name for field in fields(script.Args)} - {"micro_batch_size", "threads", "labeler", "resume"}
    args = replace(script.default_args(task, "small"), **{k: v for k, v in (saved | given).items() if k in known})
    args = replace(args, trainable_layers=None, threads=options.threads, labels=None if args.queries else args.labels)
    script.check_common_args(args)
    script.set_up_process(args)
    return script, args, model


def reference_summaries(script: Any, args: Any, codec: Any) -> dict[tuple[int, ...], tuple[str, str]]:
    """For each query, the whole post and its reference summary, where the data has one."""
    found: dict[tuple[int, ...], tuple[str, str]] = {}
    rows = script.read_rows(args.queries, plain_text=True) if args.queries else []
    for _, row in itertools.islice(rows, args.max_queries):
        summary = next((row[name] for name in ("summary", "highlights", "completion") if row.get(name)), None)
        if summary is not None:
            post = script.clean_text(args.task, script.standard_layout(row)["query"])
            query = script.fit_query(codec.encode(post), args.query_length, codec.start, codec.end, False)
            found[tuple(query)] = post, summary
    return found


def write_samples(script: Any, args: Any, inputs: Any, policy: Any, scorer: Any, queries: list[Any]) -> list[Row]:
    """One response per query. Every model gets the same random draws, which makes comparisons paired."""
    _, uniforms = script.draw(args.seed, "evaluate.py", range(len(queries)), queries, args.response_length)
    no_score = lambda queries, responses: [0.0] * len(queries)  # noqa: E731
    models = script.Models(policy, script.Critic(policy.body, False), inputs.base, scorer or no_score, inputs.judge)
    episodes = script.sample(args, inputs.codec, policy, queries, uniforms)
    rows = script.sample_rows(inputs.codec, script.make_rollout(args, inputs.codec, models, episodes, 0), len(queries))
    return [{name: value for name, value in row.items() if name != "score" or scorer} for row in rows]


def first_line(response: str) -> str:
    """The summary in a response: what follows a line break or the end-of-text token is another document."""
    return re.split(r"\n|<\|\w+\|>", response.strip())[0]


def summarise(rows: list[Row], queries: list[Any]) -> dict[str, list[float]]:
    """Each number's mean and the half-width of its 95% interval, with one observation per query."""
    results = {}
    for name in dict.fromkeys(name for row in rows for name, value in row.items() if not isinstance(value, str)):
        by_query: dict[tuple[int, ...], list[float]] = {}
        for row, query in zip(rows, queries, strict=True):
            if name in row:
                by_query.setdefault(tuple(query), []).append(row[name])
        results[name] = list(mean_interval([float(np.mean(values)) for values in by_query.values()]))
    return results


@torch.no_grad()
def evaluate(
    target: str,
    /,
    options: tyro.conf.OmitArgPrefixes[Options],
    episodes: int = 128,
    prompt: str | None = None,
    output: Path | None = None,
) -> None:
    """Evaluate TARGET, a run folder or a base model.

    Args:
        episodes: Responses per model, on as many different queries as there are.
        prompt: Only continue this text. "-" reads prompts from the keyboard, a line each.
        output: The JSON file for the results and all samples. None: a new one in the run folder, or here.
    """
    if episodes < 1 or (output and (output.exists() or not output.parent.is_dir())):
        raise UserError("--episodes must be positive, and --output a new file in an existing folder.")
    script, args, name = resolve(target, options)
    inputs = script.load_inputs(replace(args, queries=None, labels=None) if prompt else args)
    policy, codec = inputs.base, inputs.codec
    if name != args.base_model:
        with blame(f"cannot load {name}"):
            model = script.load_pretrained(script.AutoModelForCausalLM, name)
        if model.config.vocab_size != inputs.base.model.config.vocab_size:
            raise UserError(f"{name} and --base-model {args.base_model} have different vocabularies.")
        policy = script.LanguageModel(model, None, args.temperature)
    scorer = script.load_scorer(args, codec, inputs.base, "--reward", args.reward) if args.reward else None
    if prompt:
        for text in sys.stdin if prompt == "-" else [prompt]:
            tokens = codec.encode(script.clean_text(args.task, text.rstrip("\n")))
            if query := script.fit_query(tokens, args.query_length, codec.start, codec.end, True):
                for row in write_samples(script, args, inputs, policy, scorer, [query] * 4):
                    print(f"{row['query'][-60:]!r} -> {row['response']!r}", flush=True)
        return

    script.split_queries(args, inputs)
    queries = list(itertools.islice(itertools.cycle(inputs.held_out), episodes))
    is_summary = script is train_policy_tldr
    baseline = "zero-shot" if is_summary else "base"
    samples = {baseline: write_samples(script, args, inputs, inputs.base, scorer, queries)}
    if policy is not inputs.base:
        samples["policy"] = write_samples(script, args, inputs, policy, scorer, queries)
        for ours, theirs in zip(samples["policy"], samples[baseline], strict=True):
            for key in {"score", "judge"} & ours.keys():  # a tie is half a win
                ours[f"win_rate_by_{key}"] = 0.5 + 0.5 * float(np.sign(round(ours[key] - theirs[key], 4)))
    if is_summary:
        references = reference_summaries(script, args, codec)
        posts = [references.get(tuple(query), (codec.decode(query), None)) for query in queries]
        samples["lead-3"] = [
            {"query": codec.decode(q), "response": lead_3(p)} for q, (p, _) in zip(queries, posts, strict=True)
        ]
        for system, rows in samples.items():
            for row, (post, reference) in zip(rows, posts, strict=True):
                summary = row["response"] if system == "lead-3" else first_line(row["response"])
                row |= summary_metrics(post, summary, reference)

    results = {system: summarise(rows, queries) for system, rows in samples.items()}
    for index in range(min(3, episodes)):
        print(f"\n{samples[baseline][index]['query'][-300:]!r}")
        for system, rows in samples.items():
            print(f"  {system:10}{rows[index]['response']!r}")
    print(f"\n{episodes} episodes on {len(set(map(tuple, queries)))} held-out queries, with 95% intervals")
    print(" " * 20 + "".join(f"{system:>18}" for system in results))
    for key in dict.fromkeys(key for result in results.values() for key in result):
        cells = (f"{found[key][0]:z.2f} ± {found[key][1]:.2f}" if key in found else "" for found in results.values())
        print(f"{key:20}" + "".join(f"{cell:>18}" for cell in cells))
    folder = Path(target) if Path(target).is_dir() else Path()
    output = output or folder / f"evaluation-{args.task}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    script.write_json(output, {"target": target, "settings": vars(args), "results": results, "samples": samples})
    print(f"\nResults and samples: {output}")


if __name__ == "__main__":
    run_tool(evaluate)
