"""What `accelerate launch` or torchrun was told. Not all of it reaches a script."""

import itertools
import os
import re
import sys
from contextlib import suppress
from typing import Any

import psutil
import torch

from rlhf_tools.errors import UserError


def launcher() -> tuple[list[str], dict[str, str]]:
    """Its options and its environment."""
    with suppress(psutil.Error, AttributeError):
        parent: Any = psutil.Process().parent()
        words = parent.cmdline()
        if re.search(r"accelerate\S* launch|accelerate\S+launch|torchrun|torch\.distributed\.run", " ".join(words[:4])):
            options = [part for word in words[: len(words) - len(sys.argv) + 1] for part in word.split("=")]
            return [option.replace("-", "_").lstrip("_") for option in options], parent.environ()
    return [], dict(os.environ)


def check_launcher() -> None:
    for name in "MEGATRON_LM", "PARALLELISM_CONFIG":
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("1", "true"):
            raise UserError(f"--use_{name.lower()} is not supported. For a large model, use --lora-rank.")
    options, _ = launcher()
    steps = [value for name, value in itertools.pairwise(options) if name == "gradient_accumulation_steps"]
    if {*steps, os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")} != {"1"}:
        raise UserError("--gradient_accumulation_steps does not apply: batch sizes are global. Set --micro-batch-size.")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("--dynamo_backend is not supported, because the shapes change in every step. Pass --compile.")
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) not in ("no", "bf16", "fp16"):
        raise UserError(f"--mixed_precision must be bf16, fp16 or no, not {precision}.")


def default_threads() -> int:
    """Launchers set OMP_NUM_THREADS=1 unasked, which would leave all cores but one idle."""
    options, environment = launcher()
    if "OMP_NUM_THREADS" in environment or "num_cpu_threads_per_process" in options:
        with suppress(KeyError, ValueError):
            return max(1, int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    cores = torch.get_num_threads()
    with suppress(ImportError):  # a script's six packages do not bring it
        import joblib

        cores = joblib.cpu_count(only_physical_cores=True)  # within the affinity mask and a container's quota
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
