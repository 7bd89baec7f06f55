"""Tunes the process for a run, and afterwards puts back all that the run changed, as a notebook would expect."""

import ctypes
import io
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import huggingface_hub
import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment

from rlhf_tools.errors import UserError
from rlhf_tools.runs.checkpoints import NUMPY_NUMBERS
from rlhf_tools.runs.resuming import with_recorded_paths
from rlhf_tools.speed.launcher import check_launcher, default_threads
from rlhf_tools.speed.trunks import TRUNKS

TUNING = {
    "DISABLE_SAFETENSORS_CONVERSION": "true",  # a script sets it; naming it here has it put back
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages make allocating a large CPU tensor 6 times faster
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",  # oneDNN would keep kernels for 1,024 shapes
    "LRU_CACHE_CAPACITY": "16",
}
DAYS_IN_THE_CACHE = 30


def as_switches(words: list[str]) -> list[str]:
    """`wandb agent` writes a switch as --flag_name=True."""
    words = [re.sub(r"^--(?!enable.thinking)([\w-]+)=False$", r"--no-\1", word) for word in words]
    return [re.sub(r"^(--(?!enable.thinking)[\w-]+)=True$", r"\1", word) for word in words]


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc returns a large tensor's pages to the kernel, which must then clear them again for every gradient."""
    if platform.libc_ver()[0] != "glibc" or torch.cuda.is_available():
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max = -1, -4  # their numbers in malloc.h
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 2**26)
        libc.mallopt(mmap_max, 2**16)
        libc.malloc_trim(0)


def forget_users_files(path: list[str], modules: set[str]) -> None:
    """Those that the run has imported, so that the next run sees an edit."""
    folders = {Path(entry) for entry in sys.path[: max(0, len(sys.path) - len(path))]}
    for name in sys.modules.keys() - modules:
        if Path(vars(sys.modules[name]).get("__file__") or "/").parent in folders and not name.startswith("train_"):
            del sys.modules[name]
    sys.path[:] = path


def prune_prepared_data() -> None:
    """The scripts' cache has a file for each version of the data and of their own code."""
    for path in Path(huggingface_hub.constants.HF_ASSETS_CACHE, "rlhf-reference").glob("*.jsonl"):
        with suppress(OSError):  # another run may be doing the same
            if max(path.stat().st_atime, path.stat().st_mtime) < time.time() - DAYS_IN_THE_CACHE * 86400:
                path.unlink()


def check_wandb_login() -> None:
    """Before the data is read, which can take minutes."""
    import wandb

    try:
        if os.environ.get("RANK", "0") == "0" and os.environ.get("WANDB_MODE", "online") == "online":
            wandb.login(verify=True)
    except wandb.Error as error:
        raise UserError(f"--track: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error


@contextmanager
def refusing() -> Iterator[None]:
    """The package's refusals end a run as the script's own do."""
    try:
        yield
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        print("Error: out of memory. Lower --micro-batch-size; the results stay the same.", file=sys.stderr)
        sys.exit(2)


@contextmanager
def tuned(words: list[str], forget_accelerator: Callable[[], None]) -> Iterator[None]:
    """Around a whole run. `words` is its command line, in which the switches of `wandb agent` are respelt."""
    words[:] = as_switches(words)
    with refusing(), ExitStack() as undo:
        check_launcher()
        words[:] = with_recorded_paths(words)
        if "--track" in words:
            check_wandb_login()
        undo.enter_context(patch_environment(**{name: os.environ.get(name, value) for name, value in TUNING.items()}))
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.serialization.safe_globals(NUMPY_NUMBERS))
        undo.enter_context(keeping_freed_memory())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        for library in transformers, huggingface_hub:
            undo.callback(library.logging.set_verbosity, library.logging.get_verbosity())
        if transformers.logging.is_progress_bar_enabled():
            undo.callback(transformers.logging.enable_progress_bar)
        undo.callback(forget_users_files, list(sys.path), set(sys.modules))
        undo.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
        undo.callback(TRUNKS.clear)
        # accelerate's state is global, and holds the precision of whoever came first.
        undo.callback(AcceleratorState._shared_state.update, dict(AcceleratorState._shared_state))
        for reset in AcceleratorState._reset_state, forget_accelerator:
            reset()
            undo.callback(reset)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may have letters that the terminal lacks
            sys.stdout.reconfigure(errors="backslashreplace")
        sys.dont_write_bytecode = True  # a .pyc hides an edit that was made within the same second
        torch.set_num_threads(default_threads())
        huggingface_hub.logging.set_verbosity_error()
        prune_prepared_data()
        yield
