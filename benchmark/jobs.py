"""Many short runs, a few at a time, each on one thread. What has finished is not run again."""

import contextlib
import multiprocessing
import runpy
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rlhf_tools.errors import UserError
from rlhf_tools.files import Row, read_json

ROOT = Path(__file__).resolve().parents[1]
POLICY_SCRIPT = ROOT / "train_policy_sentiment.py"
REWARD_SCRIPT = ROOT / "train_reward_sentiment.py"


@dataclass
class Job:
    file: Path
    folder: Path
    words: list[str]

    @property
    def summary(self) -> Row:
        return read_json(self.folder / "summary.json")


def run_job(job: Job) -> None:
    """A run that has finished only has its flags compared. Its checkpoints go, as a hundred would fill a disk."""
    log = job.folder.with_name(f"{job.folder.name}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    is_new = not job.summary
    started = time.monotonic()
    sys.argv = [str(job.file), "--threads", "1", *job.words, "--output-dir", str(job.folder), "--resume"]
    try:
        with log.open("a", buffering=1) as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
            runpy.run_path(str(job.file), run_name="__main__")
    except SystemExit as stop:
        raise UserError(f"{job.folder} has stopped: {log.read_text().splitlines()[-1]}") from stop
    shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
    if is_new:
        print(f"{job.folder}: {time.monotonic() - started:.0f} s", flush=True)


def run_jobs(jobs: list[Job], workers: int) -> None:
    if workers == 1:
        for job in jobs:
            run_job(job)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run_job, jobs))
