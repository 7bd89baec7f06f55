"""Runs a copy as `python FILE FLAGS` would, each time in a process of its own."""

import itertools
import multiprocessing
import os
import runpy
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from torch.optim.optimizer import register_optimizer_step_post_hook

PATIENCE = 120  # seconds for a run that takes a few
STOPPED = 130
ISOLATED = {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled", "ACCELERATE_USE_CPU": "1"}

# Importing these takes longer than a run does, so a server imports them once, and each process is a fork of it.
CONTEXT: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
LIBRARIES = ["transformers.models.llama.modeling_llama", "accelerate", "peft", "tyro", "torch._dynamo", __name__]


class RunFailed(Exception):
    """A run of the copy has crashed or hung."""


def run_file(file: Path, words: list[str], log: Path, environment: dict[str, str], stop_after: int | None) -> None:
    """In the new process. Ctrl-C comes at the `stop_after`-th step of any optimizer."""
    os.environ.update(ISOLATED | environment)
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    huggingface_hub.constants.HF_ASSETS_CACHE = str(log.parent / "cache")
    sys.modules["matplotlib"] = None  # type: ignore[assignment]  # nobody will look at these runs' curves
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    steps = itertools.count(1)

    def after_step(*_: Any) -> None:
        if next(steps) == stop_after:
            signal.raise_signal(signal.SIGINT)

    register_optimizer_step_post_hook(after_step)
    sys.argv = [str(file), *words]
    sys.path.insert(0, str(file.parent))
    runpy.run_path(str(file), run_name="__main__")


def group_of(size: int) -> list[dict[str, str]]:
    """What a launcher would tell each process."""
    if size == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


@dataclass
class Runner:
    file: Path
    folder: Path  # for the runs and their logs

    def run(self, name: str, words: list[str], processes: int = 1, stop_after: int | None = None) -> bool:
        """Returns whether the run has finished. If not, it has stopped as it was asked to."""
        CONTEXT.set_forkserver_preload(LIBRARIES)
        started = {}
        for rank, environment in enumerate(group_of(processes)):
            log = self.folder / f"{name}-{rank}.log"
            started[log] = CONTEXT.Process(target=run_file, args=(self.file, words, log, environment, stop_after))
            started[log].start()
        try:
            for log, process in started.items():
                process.join(PATIENCE)
                if process.exitcode is None:
                    raise RunFailed(f"a run has hung for {PATIENCE} seconds")
                if process.exitcode and not (stop_after and process.exitcode == STOPPED):
                    ending = log.read_text(errors="replace").strip().splitlines()[-8:]
                    raise RunFailed("a run has crashed:\n" + "\n".join(ending))
        finally:
            for process in started.values():
                process.kill()
        return not any(process.exitcode for process in started.values())

    def help(self) -> str:
        self.run("help", ["--help"])
        return (self.folder / "help-0.log").read_text(errors="replace")
