"""Faults, and resuming after them."""

import errno
import importlib
import io
import json
import os
import random
import shutil
import time
from pathlib import Path
from signal import SIGINT

import filelock
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import train_policy_sentiment as script
import train_reward_sentiment
from helpers import (
    PLANTED,
    ROOT,
    assert_same_run,
    finish,
    flags,
    make_model,
    metrics,
    refusal,
    stage,
    start,
    summary,
    train,
    weights,
)
from rlhf_tools.commands import export
from rlhf_tools.runs.plots import plot_curves

# The judge is called once for the labels, then once per update.
OPTIONS = dict(judge=f"{PLANTED}:faulty_vowels", total_episodes=48, save_interval=2, kl_target=0.1, kl_horizon=50)


@pytest.fixture
def unbroken(tiny, tmp_path_factory):
    """Trained once, and only read."""
    folder = tmp_path_factory.getbasetemp() / "unbroken"
    if not folder.exists():
        train(tiny, output_dir=folder, **OPTIONS)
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
def test_a_signal_ends_with_the_flags_that_resume(tiny, unbroken, monkeypatch, capsys, signal, at):
    interrupt(tiny, monkeypatch, at, signal, queries=shutil.copy(tiny / "queries.jsonl", "."))
    Path("queries.jsonl").unlink()
    script.main(capsys.readouterr().err.split("run with")[-1].split())
    assert_same_run(Path("run"), unbroken)
    assert summary(Path("run")) == summary(unbroken)
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {"last.pt", "previous.pt", "reward1-0.pt"}


def test_finished_work_is_not_redone(tiny, monkeypatch):
    interrupt(tiny, monkeypatch, 2)
    for name in "reward_step", "normalize":
        monkeypatch.setattr(script, name, None)
    train(tiny, resume=True, **OPTIONS)
    assert len(Path("calls").read_text()) == 1 + 6 + 2  # the updates and the evaluation, and the labels once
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
    assert len(calls) == len(metrics(whole, "reward_metrics.jsonl")) + 1  # only the interrupted step


def test_sigkill_at_random_moments_and_inside_a_save(tiny, unbroken):
    command, generator = [ROOT / "train_policy_sentiment.py", *flags(tiny, resume=True, **OPTIONS)], random.Random(0)
    for trigger in "checkpoints/.partial*", "metrics.jsonl", "checkpoints/previous.pt":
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
    newest = Path("run/checkpoints/last.pt")
    newest.write_bytes(newest.read_bytes()[:5000])
    for name in "metrics.jsonl", "labels.jsonl":
        with Path("run", name).open("a") as file:
            file.write('{"torn')
    assert f"{newest} is damaged. Move it away" in refusal(capsys, tiny, resume=True, **OPTIONS)
    newest.unlink()
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)


def test_one_flipped_bit_is_found_and_the_file_is_kept(tiny, monkeypatch, capsys):
    interrupt(tiny, monkeypatch, 7)
    newest = Path("run/checkpoints/last.pt")
    content = bytearray(newest.read_bytes())
    weight = stage("ppo")["weights"]["policy.model.transformer.wte.weight"]
    content[content.index(weight.numpy().tobytes()) + 100] ^= 1
    newest.write_bytes(content)
    assert f"{newest} is damaged" in refusal(capsys, tiny, resume=True, **OPTIONS)
    assert newest.read_bytes() == content


def test_a_whole_checkpoint_that_does_not_load_is_left_alone(tiny, monkeypatch, capsys):
    interrupt(tiny, monkeypatch, 5)
    files = {path: path.read_bytes() for path in [*Path("run/checkpoints").iterdir(), Path("run/metrics.jsonl")]}
    fail_on_call(monkeypatch, torch, "load", 1, OSError(errno.EIO, "Input/output error"))
    assert "Input/output error" in refusal(capsys, tiny, resume=True, **OPTIONS)
    assert files == {path: path.read_bytes() for path in files}


def test_numpy_numbers_resume_and_other_objects_fail_at_the_first_save(tiny, monkeypatch, capsys):
    monkeypatch.setattr(script, "next_kl_coef", lambda args, coef, kl: np.clip(coef * 2, 0, 1))
    interrupt(tiny, monkeypatch, 4, kl_coef=0.15)
    resumed = train(tiny, resume=True, kl_coef=0.15, **OPTIONS)
    assert [row["objective/kl_coef"] for row in metrics(resumed)] == [0.15, 0.3, 0.6, 1, 1, 1]
    monkeypatch.setattr(
        script, "make_adam", lambda model, lr: torch.optim.SGD([{"params": model.parameters(), "a": Path()}], lr)
    )
    assert "pathlib" in refusal(capsys, tiny, output_dir="other")


@pytest.mark.parametrize("fault", ["SIGINT", "SIGTERM", "nan"])
def test_a_fault_keeps_the_last_finished_update_which_can_be_exported(tiny, unbroken, fault, monkeypatch):
    monkeypatch.setenv("FAULT_AT", "5")
    monkeypatch.setenv("FAULT", fault)
    options = OPTIONS | dict(save_interval=100)
    with pytest.raises(SystemExit):
        train(tiny, **options)
    state = stage("ppo")
    export.export_policy(Path("run"), Path("exported"))
    name = "transformer.h.0.mlp.c_fc.weight"
    assert state["step"] == (3 if fault == "nan" else 4) and torch.equal(
        weights(Path("exported"))[name], state["weights"][f"policy.model.{name}"]
    )
    assert_same_run(train(tiny, resume=True, **options), unbroken)


def test_a_judge_that_fails_in_the_evaluation_does_not_cost_the_policy(tiny, unbroken, monkeypatch, capsys):
    monkeypatch.setenv("FAULT_AT", "8")
    monkeypatch.setenv("FAULT", "nan")
    assert "finite number" in refusal(capsys, tiny, **OPTIONS)
    torch.testing.assert_close(weights(Path("run/policy")), weights(unbroken / "policy"), atol=0, rtol=0)


def test_another_spelling_or_directory_resumes_and_a_short_log_gets_no_padding(tiny, monkeypatch, capsys):
    shutil.copy(tiny / "queries.jsonl", ".")
    shutil.copy(PLANTED, "mine.py")
    interrupt(tiny, monkeypatch, 5, queries="queries.jsonl", judge="mine.py:faulty_vowels")
    with pytest.raises(SystemExit):
        train_reward_sentiment.main(["--output-dir", "run", "--resume"])
    assert "'stage': 'policy'" in capsys.readouterr().err
    assert not Path("run/summary.json").exists()
    Path("run/metrics.jsonl").write_text(Path("run/metrics.jsonl").read_text()[:2000])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    paths = dict(queries="./../queries.jsonl", judge="../mine.py:faulty_vowels", output_dir="../run")
    assert [row["global_step"] for row in metrics(train(tiny, resume=True, **OPTIONS | paths))] == [0, 4, 5]


def test_evaluating_on_the_way_changes_nothing_and_keeps_the_best_policy(tiny, monkeypatch):
    Path("mine.py").write_text("def f(q, r):\n    return [-sum(map(x.count, 'aeiou')) for x in r]\n")
    options = dict(reward=f"{PLANTED}:faulty_vowels", judge="mine.py:f", total_episodes=96, batch_size=16, lr=1e-2)
    options = OPTIONS | options
    plain = train(tiny, output_dir="plain", **options)
    Path("calls").unlink()
    interrupt(tiny, monkeypatch, 6, eval_interval=2, **options)
    folder = train(tiny, resume=True, eval_interval=2, **options)
    again = train(tiny, output_dir="again", eval_interval=2, **options)
    assert_same_run(folder, again)
    rows = metrics(folder, "eval_metrics.jsonl")
    best = max(rows, key=lambda row: row["eval/judge"])
    assert [row["global_step"] for row in rows] == [0, 2, 4, 6] and best["global_step"] < 6
    assert metrics(plain) == metrics(again) and {"ppo/lr", "ppo/grad_norm"} <= metrics(plain)[0].keys()
    reloaded = train(tiny, output_dir="best", base_model=folder / "best_policy", **options | dict(total_episodes=16))
    assert summary(reloaded)["before"]["judge"] == best["eval/judge"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny, unbroken, monkeypatch, capsys):
    save = torch.save

    class FullDisk(io.BytesIO):
        def write(self, content):
            if self.tell() > 10_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    def save_until_full(state, file):
        save(state, FullDisk() if state.get("stages", {}).get("ppo", {}).get("step") == 4 else file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_until_full)
        assert "No space left" in refusal(capsys, tiny, **OPTIONS)
    assert stage("ppo")["step"] == 2
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)


def test_a_non_finite_loss_is_never_saved(tiny, unbroken, monkeypatch, capsys):
    calls, gae = [], script.gae
    with monkeypatch.context() as patch:
        patch.setattr(script, "gae", lambda *a: calls.append(1) or gae(*a) * (float("nan") if len(calls) == 8 else 1))
        assert "the loss or its gradient is not finite" in refusal(capsys, tiny, **OPTIONS)
    assert not Path("run/policy").exists()
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)


def test_out_of_memory_names_the_flag(tiny, monkeypatch, capsys):
    monkeypatch.setattr(script, "gae", lambda rewards, *_: rewards.new_empty(2**50))
    assert "Lower --micro-batch-size" in refusal(capsys, tiny)


def test_wandb_continues_and_its_failure_does_not_stop_training(tiny, unbroken, monkeypatch, capsys):
    import wandb

    interrupt(tiny, monkeypatch, 5, track=True)
    fail_on_call(monkeypatch, wandb.Run, "log", 2, ConnectionError("gone"))
    assert_same_run(train(tiny, resume=True, track=True, **OPTIONS), unbroken)
    assert capsys.readouterr().err.count("wandb has failed with ConnectionError('gone')") == 1
    assert wandb.run is None  # or the next run in this process would log into it
    ids = {path.stem for path in Path("run").glob("wandb/offline-run-*/*.wandb")}
    assert ids == {"run-" + json.loads(Path("run/args.json").read_text())["run_id"]}


def test_a_run_is_never_overwritten_or_continued_differently(tiny, monkeypatch, capsys):
    model = Path(shutil.copytree(tiny, "model"))
    interrupt(model, monkeypatch, 3)
    assert "holds a run" in refusal(capsys, model, **OPTIONS)
    assert "'lr': 0.001" in refusal(capsys, model, resume=True, lr=0.5, **OPTIONS)
    with filelock.FileLock("run/.lock"):
        assert "could not be acquired" in refusal(capsys, model, resume=True, **OPTIONS)
    make_model(model, initializer_range=0.06)
    assert "base_model" in refusal(capsys, model, resume=True, **OPTIONS)
    assert len(metrics(Path("run"))) == 2


def test_a_resume_touches_only_its_own_files(tiny, unbroken, monkeypatch):
    interrupt(tiny, monkeypatch, 5)
    mine = [Path("run/checkpoints", name) for name in ("keep.pt", "999999.pt")]
    for path in mine:
        path.write_text("mine")
    assert_same_run(train(tiny, resume=True, **OPTIONS), unbroken)
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_a_signal_saves_though_the_terminals_pipe_has_closed(tiny):
    process = start(ROOT / "train_policy_sentiment.py", *flags(tiny, total_episodes=8000))
    next(line for line in process.stdout if line.startswith("Update 2"))
    process.stdout.close()
    process.send_signal(SIGINT)
    assert process.wait(60) in (120, 130) and stage("ppo")["step"] == len(metrics(Path("run"))) > 2


def test_a_failing_wandb_start_and_a_full_disk_while_labelling_name_their_cause(tiny, monkeypatch, capsys):
    fail_on_call(monkeypatch, importlib.import_module("wandb"), "init", 1, ConnectionError("gone"))
    assert "--track cannot start wandb: gone" in refusal(capsys, tiny, track=True)
    fsync = os.fsync

    def full_for_labels(descriptor):
        if (
            Path("other/labels.jsonl").exists()
            and os.fstat(descriptor).st_ino == Path("other/labels.jsonl").stat().st_ino
        ):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_for_labels)
    assert "labels.jsonl: [Errno 28] No space" in refusal(
        capsys, tiny, labeler=f"{PLANTED}:most_vowels", output_dir="other"
    )


def test_a_finished_run_that_lacks_its_curves_gets_them_on_resume(tiny, monkeypatch):
    folder = train(tiny, total_episodes=8)
    assert not (folder / "curves.png").exists()  # conftest.py has turned the drawing off
    monkeypatch.setattr("rlhf_tools.runs.plots.plot_curves", plot_curves)
    train(tiny, total_episodes=8, resume=True)
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_data_that_was_cut_short_is_refused(tiny, monkeypatch, capsys):
    interrupt(tiny, monkeypatch, 3)
    path = Path("run/prepared_data.jsonl")
    path.write_text("".join(path.read_text().splitlines(True)[:100]))
    assert "prepared_data.jsonl is damaged" in refusal(capsys, tiny, resume=True, **OPTIONS)


@pytest.mark.parametrize("change", [lambda x: 2 * x, lambda x: -x, lambda x: x.flip(0)], ids=["double", "sign", "swap"])
@pytest.mark.parametrize("role", ["base_model", "reward"])
def test_other_weights_are_refused_however_little_their_bits_differ(tiny, role, change, monkeypatch, capsys):
    model = Path(shutil.copytree(tiny, "model"))
    reward = train(tiny, train_reward_sentiment, output_dir="reward") / "reward_model"
    interrupt(model, monkeypatch, 2, reward=reward)
    folder = model if role == "base_model" else reward
    changed = weights(folder)
    changed["transformer.h.0.mlp.c_fc.weight"] = change(changed["transformer.h.0.mlp.c_fc.weight"])
    save_file(changed, "changed", {"format": "pt"})
    Path("changed").replace(folder / "model.safetensors")
    assert f"other values of these: {{'{role}'" in refusal(capsys, model, resume=True, reward=reward, **OPTIONS)
