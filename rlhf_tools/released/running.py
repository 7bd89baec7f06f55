"""Released names for processes, a run's files, its bookkeeping and the command line."""

import functools
import itertools
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, get_args

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm import tqdm

from rlhf_tools.errors import UserError
from rlhf_tools.extras import advice, labelling, process, records, stops

NAMES = """Source FREE NO_ROOM MOST_COLLECTED_LABELS MAY_BE_ZERO PPO_TERMS Process PROCESS Training place_in_user_code
counting clock share_tensors on_any_process flag_of notes_on fields_noted changed_settings read_code save_adapter
reading run_info ask_labeler round_metrics speed_metrics held_out_rollout check_range check_common_args start_process
forget_run borrowed_process uses_bf16 patient_group"""
Row = dict[str, Any]
Source = Annotated[str, "may be a path"]
FREE = "does not change the result, so it may differ on --resume"
NO_ROOM = "If the disk is full, make room and pass --resume."
MOST_COLLECTED_LABELS = 10_000_000
MAY_BE_ZERO = "seed truncate_after held_out_fraction reward_lr lr kl_coef gamma lam vf_coef entropy_coef"
PPO_TERMS = (
    *("loss/total", "loss/policy", "loss/value", "policy/approxkl", "policy/clipfrac", "policy/entropy"),
    *("val/clipfrac", "val/error", "val/vpred"),
)


@dataclass
class Process:
    accelerator: Any = None
    summed: set[torch.Tensor] = field(default_factory=set)
    mid_step: bool = False
    working_alone: bool = False
    signalled_at: float | None = None
    user_folders: set[Path] = field(default_factory=set)
    phase_ends: dict[str, float] = field(default_factory=dict)


PROCESS = stops.STOP  # which has those fields that still mean something
vars(PROCESS).update(vars(Process()) | vars(PROCESS))


def Training(script: Any) -> type:
    class Training(script.PolicyTraining):
        def __init__(self, args: Any, inputs: Any, run: Any, models: Any, optimizer: Any, before_update: Any) -> None:
            super().__init__(args, inputs, run, models, optimizer)
            self.before_update = before_update

    return Training


def place_in_user_code(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not f.filename.startswith((sys.prefix, sys.base_prefix, "<"))]
    return f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""


def counting(items: Iterable[Any], stage: str) -> Iterable[Any]:
    return tqdm(items, stage, file=sys.stdout, delay=1, leave=False)


def clock() -> float:
    if PartialState().device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def share_tensors(script: Any, state: Row) -> Row:
    return script.on_main(lambda: state)


def on_any_process(condition: bool) -> bool:
    return any(gather_object([condition]))


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def notes_on(annotation: Any) -> list[Any]:
    return [*getattr(annotation, "__metadata__", ()), *itertools.chain(*map(notes_on, get_args(annotation)))]


def fields_noted(script: Any, settings: Any, note: Any) -> list[str]:
    own = {FREE: script.FREE_ON_RESUME.split(), notes_on(Source)[0]: script.SOURCES}.get(note, ())
    return [entry.name for entry in fields(settings) if entry.name in own or note in notes_on(entry.type)]


def changed_settings(script: Any, args: Any, saved: Row, extra: Row) -> list[str]:
    old = {entry.name: entry.default for entry in fields(args)} | {"mixed_precision": "no"} | saved
    new = asdict(args) | {"mixed_precision": script.mixed_precision()} | extra
    old, new = json.loads(json.dumps([old, new], default=str))
    same = fields_noted(script, args, FREE) + records.same_places(old, new, script.SOURCES)
    same += [name for name in ("labels", "queries") if old[name] and new[name]]
    changed = [name for name in new if name not in same and old.get(name) != new[name]]
    return [f"{flag_of(name)} was {old.get(name)!r}, now {new[name]!r}" for name in changed]


def read_code(script: Any, args: Any, algorithm: Callable[..., Row] | None) -> records.Code:
    return records.read_code(script.names["__file__"], algorithm, vars(args))


def save_adapter(script: Any, args: Any, policy: Any, path: Path) -> None:
    script.extra("adapters", "an adapter").save(script.clone(policy.model), args.base_model, path)


def reading(flag: str, source: str) -> Any:
    return advice.offering_the_converter(flag, source)


def run_info(run: Any, wanted: range, sources: Sequence[Any]) -> Row:
    return labelling.run_info(asdict(run.args), run.round, wanted, sources)


def ask_labeler(run: Any, labeler: Callable[..., Any], questions: list[Row]) -> None:
    labelling.keep_answers(labeler, questions, asdict(run.args))


def round_metrics(run: Any, update: int) -> Row:
    if (last := run.state["rounds"][-1]).get("update") != update:
        return {}
    return {"labels/stale_accuracy": last["stale_accuracy"], "labels/count": last["labels"]["read"]}


def speed_metrics(args: Any, elapsed: float, phases: dict[str, float]) -> dict[str, float]:
    row = {"elapsed/time": elapsed, "elapsed/fps": args.batch_size * args.response_length / sum(phases.values())}
    if PartialState().device.type == "cuda":
        row["elapsed/peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return row | {f"elapsed/time_{name}": seconds for name, seconds in phases.items()}


def held_out_rollout(script: Any, args: Any, inputs: Any, models: Any) -> Any:
    _, uniforms = script.draw(args.seed, "evaluation", range(args.eval_episodes), inputs.held_out, args.response_length)
    queries = list(itertools.islice(itertools.cycle(inputs.held_out), args.eval_episodes))
    return models.respond(args, inputs.codec, queries, uniforms)


def check_range(flag: str, value: float, allowed: Any) -> None:
    rules = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
    for rule, words in rules.items():
        if (limit := getattr(allowed, rule)) is not None and not getattr(float(value), f"__{rule}__")(float(limit)):
            raise UserError(f"{flag} must be {words} {limit:,}, not {value}.")


def check_common_args(script: Any, args: Any) -> None:
    script.check_args(args)


def start_process() -> PartialState:
    avoids_mps = torch.backends.mps.is_available() and "ACCELERATE_TORCH_DEVICE" not in os.environ
    return PartialState(cpu=avoids_mps or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"))


def forget_run(script: Any, modules: set[str]) -> None:
    for name in sys.modules.keys() - modules:
        file = vars(sys.modules[name]).get("__file__") or sys.prefix
        if not file.startswith((sys.prefix, sys.base_prefix)) and not name.startswith(("rlhf_tools", "train_")):
            del sys.modules[name]
    script.accelerator.cache_clear()


@contextmanager
def borrowed_process(script: Any) -> Iterator[None]:
    with process.borrowed(script.accelerator.cache_clear), stops.taking_signals(""):
        yield


def uses_bf16(script: Any) -> bool:
    return script.mixed_precision() == "bf16"


@functools.cache
def patient_group() -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))
