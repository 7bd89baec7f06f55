"""Real processes under accelerate, with gloo."""

import json
import os
from pathlib import Path

import psutil
import pytest

from helpers import PLANTED, ROOT, assert_same_run, finish, flags, free_port, start, train

SCRIPT = ROOT / "train_policy_sentiment.py"
# Batches of 6 and 3 leave four processes with uneven shards, and some with none.
OPTIONS = dict(batch_size=6, minibatches=2, total_episodes=24, reward_batch_size=3, kl_target=0.1, kl_horizon=50)
OPTIONS |= dict(judge=f"{PLANTED}:faulty_vowels", save_interval=1, truncate_text=".", micro_batch_size=2)
ONLINE = dict(initial_labels=12, retrainings=2, labeler=f"{PLANTED}:most_vowels", trainable_layers=2)
ON_CPU = dict(ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="")  # or accelerate's barrier wants a GPU for each process


def launch(tiny, processes, *launcher, environment=None, **changes):
    command = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", processes]
    command += launcher or ["--main_process_port", free_port()]
    return start(*command, SCRIPT, *flags(tiny, **OPTIONS | changes), **ON_CPU | (environment or {}))


def world_size(folder="run"):
    return json.loads(Path(folder, "args.json").read_text())["num_processes"]


def test_four_processes_give_the_same_online_run(tiny):
    output = finish(launch(tiny, 4, **ONLINE))
    assert world_size() == 4 and output.count("Preset small") == output.count("Policy: ") == 1
    assert_same_run(Path("run"), train(tiny, output_dir="one", **OPTIONS | ONLINE), 1e-4)


def test_two_machines_without_a_shared_disk_give_the_same_run(tiny, monkeypatch):
    common = ["--num_machines", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        second = launch(tiny, 2, *common, "--machine_rank", 1)
    finish(launch(tiny, 2, *common, "--machine_rank", 0))
    assert "Preset" not in finish(second) and not os.listdir("elsewhere") and world_size() == 2
    assert_same_run(Path("run"), train(tiny, output_dir="one", **OPTIONS), 1e-4)


def test_when_a_process_dies_the_other_ends_and_one_process_resumes(tiny):
    # No launcher here, which would do the killing itself.
    group = dict(ON_CPU, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    group |= dict(FAULT="SIGKILL", FAULT_AT="4", LOCAL_WORLD_SIZE="2")
    first, second = (start(SCRIPT, *flags(tiny, **OPTIONS), RANK=rank, LOCAL_RANK=rank, **group) for rank in "01")
    finish(first, code=-9)
    finish(second, code=None)
    assert world_size() == 2 and not psutil.pid_exists(second.pid)
    assert_same_run(train(tiny, resume=True, **OPTIONS), train(tiny, output_dir="one", **OPTIONS), 1e-4)


def test_processes_that_have_not_joined_are_refused(tiny, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit):
        train(tiny)
    assert "ACCELERATE_USE_CPU=1" in capsys.readouterr().err and not Path("run").exists()
