"""Evaluate a run folder or a base model on held-out queries, or let it continue a prompt.

rlhf-evaluate runs/my-run
rlhf-evaluate distilbert/distilgpt2 --task cnndm --queries articles.jsonl
rlhf-evaluate runs/my-run --prompt "The film was"
"""

import hashlib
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

if not __package__:
    import checkout  # noqa: F401

from rlhf_tools.checkout import run_tool
from rlhf_tools.intervals import mean_interval, plus_minus
from rlhf_tools.summary_metrics import lead_3, summary_metrics

import train_policy_sentiment
import train_policy_tldr
from train_policy_tldr import Row, UserError, blame


@dataclass
class Options:
    """Settings that are None come from the run, or for a base model from the task's small preset."""

    task: Literal["sentiment", "descriptiveness", "tldr", "cnndm"] | None = None
    """What to prompt for."""
    queries: str | None = None
    """A file, URL or Hub data set. Only its held-out share is used."""
    held_out_fraction: float | None = None
    """That share. Queries that the run trained on are left out in any case."""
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
    script: bool = False
    """Execute the run's own script.py, and any FILE.py that it keeps in its folder, in place of this version's."""


def run_settings(folder: Path) -> Row:
    """With the paths that it had, where it is evaluated from another working directory."""
    with blame(f"cannot read {folder / 'args.json'}"):
        saved = dict(json.loads((folder / "args.json").read_bytes()))
    for name, path in saved.get("paths", {}).items():
        if path and Path(path.rpartition(":")[0] if ".py:" in path else path).exists():
            saved[name] = path
    return saved | {"legacy_data": saved.get("legacy_data", True)}


def choose_script(folder: Path, saved: Row, task: str, own: bool) -> Any:
    script = train_policy_tldr if task in ("tldr", "cnndm") else train_policy_sentiment
    if own:
        with blame(f"--script cannot run {folder / 'script.py'}"):
            return script.import_file((folder / "script.py").resolve(), (folder / "script.py").read_bytes())
    ran = saved.get("code", {}).get("script", {}).get("sha256")
    if ran and ran != hashlib.sha256(Path(str(script.__file__)).read_bytes()).hexdigest():
        print(f"Warning: the run came from a different script than {script.__name__}.py. --script uses its own copy.")
    return script


def check_functions(folder: Path, saved: Row, given: Row, own: bool) -> None:
    """Point `saved` at the run's copies if they are asked for. Otherwise, nothing in its folder is executed."""
    for role in {"reward", "judge"} - given.keys():
        file, _, name = str(saved.get(role)).rpartition(":")
        if not file.endswith(".py"):
            continue
        path = Path(file).expanduser().resolve()
        ran = saved.get("code", {}).get(role, {}).get("sha256")
        is_same = path.is_file() and ran in (None, hashlib.sha256(path.read_bytes()).hexdigest())
        if own and not is_same:
            saved[role] = f"{folder / 'code' / role}.py:{name}"
        elif not own and path.is_relative_to(folder.resolve()):
            raise UserError(
                f"--{role} {path} lies in the run's folder. Pass --script to execute it, or another --{role}."
            )
        elif path.is_file() and not is_same:
            print(f"Warning: {path} has changed since the run. --script uses the run's own copy.")


def resolve(target: str, options: Options) -> tuple[Any, Any, str]:
    """The script for the task, its Args, and the model to evaluate."""
    folder, saved, model = Path(target), {"base_model": target}, target
    if (folder / "args.json").exists():
        saved, model = run_settings(folder), str(folder / "policy")
        if not (folder / "policy").exists():
            raise UserError(f"{folder} has no policy/: it is a reward run, or unfinished; see rlhf-export.")
        if (folder / "reward_model").exists():
            saved["reward"] = str(folder / "reward_model")
    given = {name: value for name, value in vars(options).items() if value is not None and name != "script"}
    check_functions(folder, saved, given, options.script)
    task = given.get("task", saved.get("task", "sentiment"))
    script = choose_script(folder, saved, task, options.script)
    if saved.get("task", task) != task:  # another task has its own prompt and data
        saved = {
            name: saved[name] for name in ("base_model", "reward", "query_length", "response_length") if name in saved
        }
    known = {field.name for field in fields(script.Args)} - {
        "micro_batch_size",
        "threads",
        "labeler",
        "resume",
        "lora_rank",
    }
    args = replace(script.default_args(task, "small"), **{k: v for k, v in (saved | given).items() if k in known})
    args = replace(args, trainable_layers=None, threads=options.threads, dry_run=False)
    script.check_common_args(replace(args, judge=args.judge or "not needed"))
    script.set_up_process(args)
    return script, args, model


def reference_summaries(script: Any, args: Any, codec: Any) -> dict[tuple[int, ...], tuple[str, str]]:
    """For each query, the whole post and its reference summary, where the data has one."""
    found: dict[tuple[int, ...], tuple[str, str]] = {}
    rows = script.read_rows(args.queries, True, args.encoding) if args.queries else []
    for _, row in itertools.islice(rows, args.max_queries):
        summary = next((row[name] for name in ("summary", "highlights", "completion") if row.get(name)), None)
        if summary is not None:
            post = script.clean_text(args.task, script.standard_layout(row)["query"])
            query = script.make_query(args, codec, script.standard_layout(row)["query"], labelled=False)
            found[tuple(query)] = post, summary
    return found


def unseen_queries(script: Any, args: Any, inputs: Any, target: str) -> list[Any]:
    """Held-out queries, less any that the run trained on: other lengths, shares or files would split differently."""
    folder = Path(target)
    saved = run_settings(folder) if (folder / "args.json").exists() else {}
    names = ("queries", "query_length", "held_out_fraction")
    own = replace(args, **{name: saved[name] for name in names if saved.get("task") == args.task})
    if own == args:
        script.split_queries(args, inputs)
        return inputs.held_out
    labels, queries, _ = script.read_data(own, inputs.codec)
    theirs = replace(inputs, labels=labels, queries=queries)
    script.split_queries(own, theirs)
    if not inputs.queries:  # model-written ones of another length would be the run's own, longer or shorter
        return [script.make_query(args, inputs.codec, inputs.codec.query_text(q), False) for q in theirs.held_out]

    def names_of(query: Any) -> set[Any]:
        return {tuple(query), *getattr(query, "origins", ())}

    seen = [*theirs.queries, *(label.query for label in (labels.trained if labels else []))]
    trained = set().union(*map(names_of, seen))
    if args.queries == own.queries and args.held_out_fraction >= own.held_out_fraction:
        candidates = inputs.queries
    else:
        script.split_queries(args, inputs)
        candidates = inputs.held_out
    if not (unseen := [query for query in candidates if not names_of(query) & trained]):
        raise UserError("with these settings, every query is one that the run trained on.")
    return unseen


def write_samples(script: Any, args: Any, inputs: Any, policy: Any, scorer: Any, queries: list[Any]) -> list[Row]:
    """One response per query. Every model gets the same random draws, which makes comparisons paired."""
    _, uniforms = script.draw(args.seed, "evaluate.py", range(len(queries)), queries, args.response_length)
    no_score = lambda queries, responses: [0.0] * len(queries)  # noqa: E731
    reference = inputs.reference or inputs.base
    models = script.Models(policy, script.Critic(policy.body, False), reference, scorer or no_score, inputs.judge)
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
    if not 1 <= episodes <= 10**6 or (output and (output.exists() or not output.parent.is_dir())):
        raise UserError("--episodes must be 1 to 1,000,000, and --output a new file in an existing folder.")
    script, args, name = resolve(target, options)
    if prompt:  # a typed prompt has no columns
        needy = [
            role
            for role, spec in script.function_flags(args).items()
            if any(script.further_parameters(script.load_function(spec)).values())
        ]
        args = replace(args, queries=None, labels=None, **dict.fromkeys(needy))
    inputs = script.load_inputs(args)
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
            if query := script.make_query(args, codec, text.rstrip("\n"), labelled=True):
                for row in write_samples(script, args, inputs, policy, scorer, [query] * 4):
                    print(f"{row['query'][-60:]!r} -> {row['response']!r}", flush=True)
        return

    queries = list(itertools.islice(itertools.cycle(unseen_queries(script, args, inputs, target)), episodes))
    is_summary = args.task in ("tldr", "cnndm")
    baseline = "zero-shot" if is_summary else "base"
    samples = {baseline: write_samples(script, args, inputs, inputs.base, scorer, queries)}
    if policy is not inputs.base:
        samples["policy"] = write_samples(script, args, inputs, policy, scorer, queries)
        for ours, theirs in zip(samples["policy"], samples[baseline], strict=True):
            for key in {"score", "judge"} & ours.keys():  # a tie is half a win
                ours[f"win_rate_by_{key}"] = 0.5 + 0.5 * float(np.sign(round(ours[key] - theirs[key], 4)))
    if is_summary:
        references = reference_summaries(script, args, codec)
        posts = [references.get(tuple(query), (codec.query_text(query), None)) for query in queries]
        samples["lead-3"] = [
            {"query": codec.query_text(q), "response": lead_3(p)} for q, (p, _) in zip(queries, posts, strict=True)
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
        cells = (plus_minus(found[key][0], found[key][1]) if key in found else "" for found in results.values())
        print(f"{key:20}" + "".join(f"{cell:>18}" for cell in cells))
    folder = Path(target) if Path(target).is_dir() else Path()
    output = output or folder / f"evaluation-{args.task}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    script.write_json(output, {"target": target, "settings": vars(args), "results": results, "samples": samples})
    print(f"\nResults and samples: {output}")


def main() -> None:
    run_tool(evaluate)


if __name__ == "__main__":
    main()
