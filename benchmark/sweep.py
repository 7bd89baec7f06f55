"""Run a training script over seeds, tasks and flag values. Run the same command again to finish what is unfinished.

python benchmark/sweep.py my_copy.py runs/mine --seeds 1 2 3 --vary lr=1e-4,3e-4 --flags="--preset small"
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from checkout import UserError, run_tool


def git_commit(script: Path) -> str:
    """Marked as dirty when tracked files have changed, or the script is not tracked."""
    git = ["git", "-C", str(script.resolve().parent)]
    try:
        commit = subprocess.check_output(
            [*git, "describe", "--always", "--dirty"], text=True, stderr=subprocess.DEVNULL
        )
        tracked = subprocess.check_output([*git, "ls-files", script.name])
    except (OSError, subprocess.CalledProcessError):
        return "no-commit"
    return commit.strip() if tracked else commit.strip().removesuffix("-dirty") + "-dirty"


def grid(tasks: tuple[str, ...], vary: tuple[str, ...]) -> dict[str, list[str]]:
    """The flags of each combination, by the name of its folder."""
    axes = [[("task", task) for task in tasks]] if tasks else []
    for entry in vary:
        if not (match := re.fullmatch(r"-*([\w-]+)=(.+)", entry)):
            raise UserError(f"--vary takes FLAG=VALUE,VALUE, not {entry!r}.")
        axes.append([(match[1].replace("_", "-"), value) for value in match[2].split(",")])
    groups = {}
    for settings in itertools.product(*axes):
        switches = {"True": "--{}", "False": "--no-{}"}
        flags = [switches.get(value, "--{}={}").format(name, value) for name, value in settings]
        groups["_".join(f"{name}={quote(value, safe='')}" for name, value in settings)] = flags
    return groups


def run_job(command: list[str], log: Path, commit: str) -> int:
    log.parent.mkdir(parents=True, exist_ok=True)
    tags = ",".join(filter(None, [os.environ.get("WANDB_TAGS"), commit]))
    with log.open("a") as file:
        code = subprocess.call(
            command, stdout=file, stderr=file, env=os.environ | {"GIT_COMMIT": commit, "WANDB_TAGS": tags}
        )
    print(f"{'failed' if code else 'done':7}{log.with_suffix('')}", flush=True)
    return code


def sweep(
    script: Path,
    output_dir: Path,
    /,
    seeds: tuple[int, ...] = (1, 2, 3),
    tasks: tuple[str, ...] = (),
    vary: tuple[str, ...] = (),
    flags: str = "",
    launcher: str | None = None,
    workers: int = 1,
    slurm_partition: str | None = None,
    slurm_gpus: int = 1,
    slurm_hours: int = 24,
    dry_run: bool = False,
) -> None:
    """Run SCRIPT once per combination, into OUTPUT_DIR/COMBINATION/seedN.

    Args:
        seeds: The seeds of each combination.
        tasks: Values for --task. None given: the script's default.
        vary: Each is FLAG=VALUE,VALUE. A switch takes True,False.
        flags: For every run, in quotes: --flags="--preset small --track".
        launcher: What starts the script, such as "accelerate launch --num_processes 8". None: this Python.
        workers: The most runs at once. Local ones share out the cores.
        slurm_partition: Submit the runs to this Slurm partition, and wait for them.
        slurm_gpus: GPUs per Slurm job.
        slurm_hours: The time limit of a Slurm job.
        dry_run: Only print the commands.
    """
    if not script.is_file() or workers < 1 or not seeds:
        raise UserError(f"{script} must be a file, --workers at least 1, and --seeds not empty.")
    start = [*(shlex.split(launcher) if launcher else [sys.executable]), str(script)]
    if workers > 1 and not slurm_partition:
        start += ["--threads", str(max(1, (os.cpu_count() or 1) // workers))]
    jobs = {}
    for (group, varied), seed in itertools.product(grid(tasks, vary).items(), seeds):
        own = ["--seed", str(seed), "--output-dir", str(output_dir / group / f"seed{seed}"), "--resume"]
        jobs[output_dir / group / f"seed{seed}.log"] = [*start, *shlex.split(flags), *varied, *own]
    if dry_run:
        print("\n".join(map(shlex.join, jobs.values())))
        return
    arguments = list(jobs.values()), list(jobs), [git_commit(script)] * len(jobs)
    print(f"{len(jobs)} runs. Each has a .log beside its folder.", flush=True)
    if slurm_partition:
        import submitit

        cluster = submitit.AutoExecutor(output_dir / "slurm", cluster="slurm")
        cluster.update_parameters(slurm_partition=slurm_partition, slurm_array_parallelism=workers)
        cluster.update_parameters(
            gpus_per_node=slurm_gpus, cpus_per_task=8 * max(1, slurm_gpus), timeout_min=60 * slurm_hours
        )
        codes = [1 if job.exception() else job.result() for job in cluster.map_array(run_job, *arguments)]
    else:
        pool = ThreadPoolExecutor(workers)
        try:
            codes = list(pool.map(run_job, *arguments))
        finally:  # after Ctrl-C, start no more
            pool.shutdown(cancel_futures=True)
    if failed := [log for log, code in zip(jobs, codes, strict=True) if code]:
        for log in failed:
            print(f"\n{log}:", *(log.read_text().splitlines()[-3:] if log.exists() else []), sep="\n  ")
        sys.exit(f"{len(failed)} of {len(jobs)} runs failed.")


if __name__ == "__main__":
    run_tool(sweep)
