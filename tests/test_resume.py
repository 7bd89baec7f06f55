"""Faults, and resuming after them."""

import errno
import json
import random
import shlex
import time
from pathlib import Path

import filelock
import pytest
import torch

import train_policy_sentiment as script
import train_reward_sentiment
from helpers import PLANTED, ROOT, assert_same_run, finish, flags, metrics, refusal, start, summary, train, write_rows

# The judge is called once for the labels, then once per update.
OPTIONS = dict(judge=f"{PLANTED}:faulty_vowels", total_episodes=48, save_interval=2, kl_target=0.1, kl_horizon=50)


@pytest.fixture
def unbroken(tiny):
    folder = train(tiny, output_dir="unbroken", **OPTIONS)
    Path("calls").unlink()
    return folder


def interrupt(tiny, monkeypatch, at, signal="SIGINT", **changes):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setenv("FAULT_AT", str(at))
        patch.setenv("FAULT", signal)
        train(tiny, **OPTIONS | changes)
    assert stop.value.code == 130


def fail_on_call(monkeypatch, owner, name, number, error):
    calls, original = [], getattr(owner, name)

    def function(*arguments, **options):
        calls.append(1)
        if len(calls) == number:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, function)
    return calls


@pytest.mark.parametrize(("signal", "at"), [("SIGINT", 1), ("SIGTERM", 5), ("SIGINT", 9)])
def test_a_signal_ends_with_the_command_that_resumes(tiny, unbroken, monkeypatch, capsys, signal, at):
    interrupt(tiny, monkeypatch, at, signal)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command[:2] == ["accelerate", "launch"]
    script.main(command[3:])
    assert_same_run(Path("run"), unbroken)
    assert summary(Path("run")) == summary(unbroken) and len(list(Path("run/checkpoints").iterdir())) == 2


def test_finished_work_is_not_redone(tiny, monkeypatch):
    interrupt(tiny, monkeypatch, 2)
    for name in "reward_step", "normalize":
        monkeypatch.setattr(script, name, None)
    train(tiny, resume=True, **OPTIONS)
    assert len(Path("calls").read_text()) == 2 + 6 + 2  # the updates and the evaluation, but no labels
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    train(tiny, resume=True, **OPTIONS)
    assert files == {path: path.read_bytes() for path in files}


def test_the_reward_stage_resumes(tiny, monkeypatch):
    options = dict(module=train_reward_sentiment, save_interval=2, reward_batch_size=3)
    whole = train(tiny, output_dir="whole", **options)
    calls = fail_on_call(monkeypatch, train_reward_sentiment, "reward_step", 6, KeyboardInterrupt)
    with pytest.raises(SystemExit):
        train(tiny, **options)
    assert_same_run(train(tiny, resume=True, **options), whole)
    assert len(calls) == len(metrics(whole, "reward_metrics.jsonl")) + 2


def test_sigkill_at_random_moments_and_inside_a_save(tiny, unbroken):
    command, generator = [ROOT / "train_policy_sentiment.py", *flags(tiny, resume=True, **OPTIONS)], random.Random(0)
    for trigger in "checkpoints/.partial*", "metrics.jsonl", "checkpoints/000004.pt":
        process = start(*command)
        while process.poll() is None and not list(Path("run").glob(trigger)):
            time.sleep(0.0005)
        time.sleep(0 if "partial" in trigger else generator.uniform(0, 0.03))
        process.kill()
        finish(process, code=-9)
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)
    assert not list(Path("run").rglob(".partial*"))


def test_a_truncated_checkpoint_and_torn_lines(tiny, unbroken, monkeypatch, capsys):
    interrupt(tiny, monkeypatch, 7)
    newest = max(Path("run/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:5000])
    for name in "metrics.jsonl", "labels.jsonl":
        with Path("run", name).open("a") as file:
            file.write('{"torn')
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)
    assert f"{newest} is damaged" in capsys.readouterr().out


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny, unbroken, monkeypatch, capsys):
    save = torch.save

    def save_until_full(state, path):
        if state["saves"] == 4:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, path)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_until_full)
        assert "No space left" in refusal(capsys, tiny, **OPTIONS)
    assert torch.load(max(Path("run/checkpoints").iterdir()), weights_only=True)["ppo"]["step"] == 2
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)


def test_a_non_finite_loss_names_the_update_and_is_never_saved(tiny, unbroken, monkeypatch, capsys):
    calls, gae = [], script.gae
    with monkeypatch.context() as patch:
        patch.setattr(script, "gae", lambda *a: calls.append(1) or gae(*a) * (float("nan") if len(calls) == 8 else 1))
        assert "update 3: the loss or its gradient is not finite" in refusal(capsys, tiny, **OPTIONS)
    assert not Path("run/policy").exists()
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)


def test_out_of_memory_names_the_flag(tiny, monkeypatch):
    monkeypatch.setattr(script, "gae", lambda rewards, *_: rewards.new_empty(2**50))
    with pytest.raises(SystemExit, match="--micro-batch-size from 4"):
        train(tiny, micro_batch_size=4)


def test_wandb_continues_and_its_failure_does_not_stop_training(tiny, unbroken, monkeypatch, capsys):
    import wandb

    interrupt(tiny, monkeypatch, 5, track=True)
    fail_on_call(monkeypatch, wandb.Run, "log", 2, ConnectionError("gone"))
    assert_same_run(train(tiny, resume=True, track=True, **OPTIONS), unbroken)
    assert capsys.readouterr().out.count("wandb failed") == 1
    assert wandb.run is None  # or the next run in this process would log into it
    ids = {path.stem for path in Path("run").glob("wandb/offline-run-*/*.wandb")}
    assert ids == {"run-" + json.loads(Path("run/args.json").read_text())["run_id"]}


def test_a_run_is_never_overwritten_or_continued_differently(tiny, monkeypatch, capsys):
    options = OPTIONS | dict(queries=write_rows("queries.jsonl", [{"query": "ab"}, {"query": "cd"}]))
    interrupt(tiny, monkeypatch, 4, **options)
    assert "already holds a run" in refusal(capsys, tiny, **options)
    assert "--lr was 0.001, now 0.5" in refusal(capsys, tiny, resume=True, lr=0.5, **options)
    with filelock.FileLock("run/.lock"):
        assert "a live run is using" in refusal(capsys, tiny, resume=True, **options)
    write_rows("queries.jsonl", [{"query": "ab"}, {"query": "ce"}])
    assert "the data of --queries" in refusal(capsys, tiny, resume=True, **options)
    assert len(metrics(Path("run"))) == 2
