"""Ctrl-C and SIGTERM: a run stops where its last finished step can be saved, on all processes together."""

import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object

from rlhf_tools.output import say


@dataclass
class Stop:
    signalled_at: float | None = None
    mid_step: bool = False  # weights have moved since the run last noted where it stands
    working_alone: bool = False  # the other processes are waiting for this one
    hint: str = ""


STOP = Stop()


def on_signal(*_: Any) -> None:
    """Stop at once, unless weights are half updated or other processes depend on this one: then at the next chance."""
    if STOP.signalled_at is None:  # the launcher repeats a Ctrl-C
        STOP.signalled_at = time.monotonic()
        if PartialState().is_main_process:  # now, because the launcher kills after 5 seconds
            os.write(1, os.fsencode(f"\nStopping. {STOP.hint}\n"))
        if not STOP.mid_step and (PartialState().num_processes == 1 or STOP.working_alone):
            raise KeyboardInterrupt


@contextmanager
def deferring(words: list[str], output_dir: str) -> Iterator[None]:
    """An interrupted run ends with the command that resumes it."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    command = ["accelerate", "launch", *([] if precision == "no" else ["--mixed_precision", precision]), sys.argv[0]]
    command += [word for word in words if word != "--resume"]
    command += [] if any(word.endswith(output_dir) for word in words) else ["--output-dir", output_dir]
    with taking_signals(f"To go on from the last checkpoint:\n{shlex.join([*command, '--resume'])}"):
        try:
            yield
        except (KeyboardInterrupt, RuntimeError) as error:
            if isinstance(error, RuntimeError) and STOP.signalled_at is None:  # after a signal, a peer has left
                raise
            say(f"\nInterrupted. {STOP.hint}")
            sys.exit(130)


@contextmanager
def taking_signals(hint: str) -> Iterator[None]:
    with ExitStack() as undo:
        vars(STOP).update(vars(Stop(hint=hint)))
        undo.callback(vars(STOP).update, vars(Stop()))
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                undo.callback(signal.signal, number, signal.signal(number, on_signal) or signal.SIG_DFL)
        yield


def hold() -> None:
    STOP.mid_step = True


def release() -> None:
    """All processes come here after each step."""
    STOP.mid_step = False
    if any(gather_object([STOP.signalled_at is not None])):
        raise KeyboardInterrupt


def wait_for(ranks: Iterable[int]) -> None:
    """Until those processes have come this far. Unlike a collective, this never times out on a download or a person."""
    if PartialState().num_processes == 1:
        return
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    calls, pause = store.add(f"rlhf/{PartialState().process_index}", 1), 1e-4
    while any(store.add(f"rlhf/{rank}", 0) < calls for rank in ranks):
        if STOP.signalled_at is not None and time.monotonic() > STOP.signalled_at + 10:
            sys.exit(130)
        time.sleep(pause := min(1.5 * pause, 0.05))


@contextmanager
def working_alone() -> Iterator[None]:
    """Around what only the main process does, such as calling a user's function. All leave it together."""
    is_main, was_alone = PartialState().is_main_process, STOP.working_alone

    def stop_if_signalled() -> None:
        if is_main and STOP.signalled_at is not None and not STOP.mid_step:
            raise KeyboardInterrupt

    try:
        STOP.working_alone = is_main
        stop_if_signalled()
        yield
        stop_if_signalled()  # a bare `except:` may have swallowed it, and returned a wrong result
    finally:
        STOP.working_alone = was_alone
        wait_for(range(PartialState().num_processes))
