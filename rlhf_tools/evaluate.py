"""Evaluate a run folder or a base model on held-out queries, or let it continue a prompt.

rlhf-evaluate runs/my-run
rlhf-evaluate distilbert/distilgpt2 --task cnndm --queries articles.jsonl
rlhf-evaluate runs/my-run --prompt "The film was"
"""

import hashlib
import importlib.util
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
import tyro

import train_policy_sentiment
import train_policy_tldr
from rlhf_tools.command_line import run_tool
from rlhf_tools.errors import UserError, blame
from rlhf_tools.extras import files, layouts
from rlhf_tools.extras.old_runs import upgraded
from rlhf_tools.extras.tables import QUERY_FIELDS, Row, field_name
from rlhf_tools.intervals import mean_interval, plus_minus
from rlhf_tools.summary_metrics import lead_3, summary_metrics

FOR_ANY_TASK = (
    *("base_model", "reward", "query_length", "response_length", "held_out_fraction", "legacy_data", "data_version"),
    *("chat", "stop_at_eos"),
)
ONLY_FOR_TRAINING = "micro_batch_size threads labeler resume lora_rank dry_run critic_from_reward initial_labels"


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
        saved = upgraded(dict(json.loads((folder / "args.json").read_bytes())))
    for name, path in saved.get("paths", {}).items():
        if path and Path(path.rpartition(":")[0] if ".py:" in path else path).exists():
            saved[name] = path
    return saved


def choose_script(folder: Path, saved: Row, task: str, own: bool) -> Any:
    script = train_policy_tldr if task in ("tldr", "cnndm") else train_policy_sentiment
    if own:
        with blame(f"--script cannot run {folder / 'script.py'}"):
            spec: Any = importlib.util.spec_from_file_location("script_of_the_run", folder.resolve() / "script.py")
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[spec.name])
        sys.modules[spec.name].UserError = UserError  # type: ignore[attr-defined]  # an old script has its own
        return sys.modules[spec.name]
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


def settings_of(script: Any, task: str, given: Row) -> Any:
    known = {field.name for field in fields(script.Args)} - set(ONLY_FOR_TRAINING.split())
    args = replace(script.default_args(task, "small"), **{name: given[name] for name in given.keys() & known})
    return replace(args, trainable_layers=None)


def resolve(target: str, options: Options) -> tuple[Any, Any, str]:
    """The script for the task, its Args, and the model to evaluate."""
    folder, saved, model = Path(target), {"base_model": target}, target
    if (folder / "args.json").exists():
        saved, model = run_settings(folder), str(folder / "policy")
        if not (folder / "policy").exists():
            raise UserError(f"{folder} has no policy/: it is a reward run, or unfinished; see rlhf-export.")
        if (folder / "reward_model/config.json").exists():
            saved["reward"] = str(folder / "reward_model")
        elif (folder / "reward_model").exists() and not options.reward:
            print(f"{folder / 'reward_model'} holds several models. For a score, give one of them as --reward.")
    given = {name: value for name, value in vars(options).items() if value is not None and name != "script"}
    check_functions(folder, saved, given, options.script)
    task = given.get("task", saved.get("task", "sentiment"))
    script = choose_script(folder, saved, task, options.script)
    if saved.get("task", task) != task:  # another task has its own prompt and data
        saved = {name: saved[name] for name in FOR_ANY_TASK if name in saved}
    args = replace(settings_of(script, task, saved | given), threads=options.threads)
    script.check_args(replace(args, judge=args.judge or "not needed"))
    script.set_up_process(args)
    return script, args, model


def reference_summaries(script: Any, args: Any, codec: Any) -> dict[tuple[int, ...], tuple[str, str]]:
    """For each query, the whole post and its reference summary, where the data has one."""
    found: dict[tuple[int, ...], tuple[str, str]] = {}
    for prompt, row in prompts_in(args):
        summary = next((row[name] for name in ("summary", "highlights", "completion") if row.get(name)), None)
        if summary is not None and isinstance(prompt, str):
            query = script.make_query(args, codec, prompt, labelled=False)
            found[tuple(query)] = script.clean_text(args.task, prompt), summary
    return found


def names_of(query: Any) -> set[Any]:
    return {tuple(query), *getattr(query, "origins", ())}


def as_the_run_split(script: Any, own: Any, inputs: Any, codec: Any, saved: Row) -> Any:
    """`inputs` with the run's own labels and queries, on the sides on which it had them."""
    labels, queries, digests = script.read_data(own, codec)
    check_digests(digests, saved)
    theirs = replace(inputs, codec=codec, labels=labels, queries=queries)
    script.split_queries(own, theirs)
    return theirs


def check_digests(digests: Row, saved: Row) -> None:
    if any(saved.get(name, digest) != digest for name, digest in digests.items()):
        print("Warning: the run's data no longer reads as it did, so queries that it trained on may count as held out.")


def unseen_queries(script: Any, args: Any, inputs: Any, target: str) -> list[Any]:
    """Held-out queries, less any that the run trained on: other tasks, shares or files would split differently."""
    folder = Path(target)
    saved = run_settings(folder) if (folder / "args.json").exists() else {}
    is_same_task = saved.get("task") == args.task
    own = replace(args, **{x: saved[x] for x in ("queries", "query_length", "held_out_fraction") if is_same_task})
    own_script, own_codec = script, inputs.codec
    if not is_same_task and args.queries and (saved.get("queries") or saved.get("labels")):
        own_script = train_policy_tldr if saved["task"] in ("tldr", "cnndm") else train_policy_sentiment
        own = settings_of(own_script, saved["task"], saved)
        own_codec = own_script.load_codec(own)
    if own == args:
        check_digests(inputs.digests, saved if is_same_task else {})
        script.split_queries(args, inputs)
        return inputs.held_out
    theirs = as_the_run_split(own_script, own, inputs, own_codec, saved)
    if not inputs.queries:  # model-written ones of another length would be the run's own, longer or shorter
        return [script.make_query(args, inputs.codec, inputs.codec.query_text(q), False) for q in theirs.held_out]
    seen = [*theirs.queries, *(label.query for label in (theirs.labels.trained if theirs.labels else []))]
    trained = set().union(*map(names_of, seen))
    for prompt, _ in () if is_same_task else prompts_in(args):  # each task prepares a text in its own way
        if names_of(own_script.make_query(own, own_codec, prompt, False)) & trained:
            trained |= names_of(script.make_query(args, inputs.codec, prompt, False))
    is_same_file = args.queries and own.queries and Path(args.queries).resolve() == Path(own.queries).resolve()
    if (is_same_file or args.queries == own.queries) and args.held_out_fraction >= own.held_out_fraction:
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
        functions = {
            x: script.load_function(spec) for x in ("reward", "judge") if ".py:" in (spec := vars(args)[x] or "")
        }
        needy = [role for role, function in functions.items() if any(layouts.wanted_columns([function]).values())]
        args = replace(args, queries=None, labels=None, **dict.fromkeys(needy))
    inputs = script.load_inputs(replace(args, output_dir=None))
    policy, codec = inputs.base, inputs.codec
    if name != args.base_model:
        with blame(f"cannot load {name}"):
            model = script.load_pretrained(transformers.AutoModelForCausalLM, name)
        if model.config.vocab_size != inputs.base.model.config.vocab_size:
            raise UserError(f"{name} and --base-model {args.base_model} have different vocabularies.")
        policy = script.LanguageModel(model, None, args.temperature)
    scorer = inputs.reward or (args.reward and script.load_scorer(args, codec, inputs.base, "--reward", args.reward))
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


def prompts_in(args: Any) -> Iterator[tuple[Any, Row]]:
    """Each prompt of --queries as the file has it, with its row."""
    rows = files.read(args.queries, True, args.encoding) if args.queries else []
    for where, given in itertools.islice(rows, args.max_queries):
        row, _, _ = layouts.in_own_fields(given, False, args.chat)
        prompt = next((row[name] for name in QUERY_FIELDS if row.get(name)), "")
        for part in train_policy_tldr.passages(prompt) if where.endswith("the text") else [prompt]:
            yield part, {field_name(name): value for name, value in row.items()}
