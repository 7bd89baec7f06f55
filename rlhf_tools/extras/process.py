"""Tunes the process for a run, and afterwards puts back all that the run changed, as a notebook would expect."""

import atexit
import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from accelerate import PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment

from rlhf_tools.extras.launcher import check_launcher, default_threads

# Huge pages make allocating a large CPU tensor 6 times faster. oneDNN would keep kernels for 1,024 shapes.
TUNING = dict(THP_MEM_ALLOC_ENABLE="1", ONEDNN_PRIMITIVE_CACHE_CAPACITY="16", LRU_CACHE_CAPACITY="16")


def as_switches(argv: list[str], settings: Any) -> list[str]:
    """`wandb agent` writes a switch as --flag_name=True."""
    switches = [f"--{entry.name}".replace("_", "-") for entry in fields(settings) if isinstance(entry.default, bool)]
    spelt = {f"{flag}=true": flag for flag in switches} | {f"{flag}=false": f"--no{flag[1:]}" for flag in switches}
    return [spelt.get(word.replace("_", "-").lower(), word) for word in argv]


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


def tune(threads: int | None) -> None:
    torch.set_num_threads(threads or default_threads())
    huggingface_hub.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it is no faster, and takes a second to plan each new length
    if PartialState().num_processes > 1:
        atexit.register(PartialState().destroy_process_group)


def forget_users_files(path: list[str], modules: set[str]) -> None:
    """Those that the run has imported, so that the next run sees an edit."""
    folders = {Path(entry) for entry in sys.path[: max(0, len(sys.path) - len(path))]}
    for name in sys.modules.keys() - modules:
        if Path(vars(sys.modules[name]).get("__file__") or "/").parent in folders and not name.startswith("train_"):
            del sys.modules[name]
    sys.path[:] = path


@contextmanager
def borrowed(forget_accelerator: Callable[[], None]) -> Iterator[None]:
    check_launcher()
    with ExitStack() as undo:
        undo.enter_context(patch_environment(**{name: os.environ.get(name, value) for name, value in TUNING.items()}))
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(keeping_freed_memory())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        for library in transformers, huggingface_hub:
            undo.callback(library.logging.set_verbosity, library.logging.get_verbosity())
        if transformers.logging.is_progress_bar_enabled():
            undo.callback(transformers.logging.enable_progress_bar)
        undo.callback(forget_users_files, list(sys.path), set(sys.modules))
        # accelerate's state is global, and holds the precision of whoever came first.
        undo.callback(AcceleratorState._shared_state.update, dict(AcceleratorState._shared_state))
        for reset in AcceleratorState._reset_state, forget_accelerator:
            reset()
            undo.callback(reset)
        yield
