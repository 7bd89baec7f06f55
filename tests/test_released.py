"""What was released keeps working. released/record.py made the files."""

import dataclasses
import functools
import importlib
import json
import re
import runpy
import shutil
import sys
from array import array
from pathlib import Path

import pytest
import torch

import train_policy_sentiment as script
from helpers import ROOT, metrics, summary, weights
from released.record import COMMON, parameters, runs_of

RELEASES = {name: ROOT / "tests/released" / name for name in ("6b46faa", "1c6e57a")}
TUNED = dict(num_labels=320, total_episodes=448, lr=1e-3, kl_coef=0.1, eval_episodes=128)  # small, for sentiment
INTERFACE = {
    f"{path} at {name}": entry
    for name, folder in RELEASES.items()
    for path, entry in json.loads((folder / "interface.json").read_text()).items()
}


@pytest.mark.parametrize("path", INTERFACE)
def test_every_name_can_be_called_as_before(path):
    module = importlib.import_module(Path(path.split()[0]).stem)
    for name, before in INTERFACE[path]["names"].items():
        member = functools.reduce(getattr, name.split("."), module)
        if before is not None:
            now = parameters(member)
            assert [p[:2] for p in now[: len(before)]] == [p[:2] for p in before], name
            assert {p[0] for p in now if p[2]} <= {p[0] for p in before if p[2]}, f"{name} needs more arguments"


@pytest.mark.parametrize("path", [path for path in INTERFACE if INTERFACE[path].get("flags")])
def test_every_flag_is_still_there(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [path, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / path.split()[0]), run_name="__main__")
    assert not stop.value.code
    assert set(INTERFACE[path]["flags"]) <= set(re.findall(r"--[a-z0-9-]+", capsys.readouterr().out))


@pytest.mark.parametrize("path", [path for path in INTERFACE if "presets" in INTERFACE[path]])
def test_the_presets_keep_their_values(path):
    for name, before in INTERFACE[path]["presets"].items():
        now = dataclasses.asdict(importlib.import_module(Path(path.split()[0]).stem).default_args(*name.split()))
        tuned = TUNED if "sentiment" in path and name.endswith("small") else {}
        assert {flag: now[flag] for flag in before} == {flag: tuned.get(flag, x) for flag, x in before.items()}


@pytest.mark.parametrize("release", RELEASES)
def test_a_stopped_run_keeps_the_values_of_a_preset_that_was_tuned_since(release):
    shutil.copytree(RELEASES[release], ".", dirs_exist_ok=True)
    flags = re.sub(r"--(num-labels|total-episodes|lr|eval-episodes) \S+", "", COMMON + runs_of(release)["ppo"][1])
    script.main([*flags.split(), "--output-dir", "stopped/ppo", "--resume"])
    resumed, expected = (weights(Path(folder, "ppo/policy")) for folder in ("stopped", "finished"))
    torch.testing.assert_close(resumed, expected, atol=2e-5, rtol=0)
    new = script.parse_args([*flags.split(), "--output-dir", "new", "--resume"])
    assert {flag: getattr(new, flag) for flag in TUNED} == TUNED


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in runs_of(release)])
def test_a_stopped_run_ends_as_the_release_ended_it(release, name, capsys):
    shutil.copytree(RELEASES[release], ".", dirs_exist_ok=True)
    module, flags, *_ = runs_of(release)[name]
    resumed, expected = Path("stopped", name), Path("finished", name)
    importlib.import_module(module).main([*(COMMON + flags).split(), "--output-dir", str(resumed), "--resume"])
    assert "Resuming from" in capsys.readouterr().out
    for model in expected.glob("*/model.safetensors"):
        torch.testing.assert_close(weights(resumed / model.parent.name), weights(model.parent), atol=2e-5, rtol=0)
    for log in expected.glob("*.jsonl"):
        for row, before in zip(metrics(resumed, log.name), metrics(expected, log.name), strict=True):
            for key, value in before.items():
                assert row[key] == (pytest.approx(value, abs=1e-4) if isinstance(value, float) else value), key
    assert summary(resumed)["labels"] == summary(expected)["labels"]
    held_out = summary(resumed)["reward_model"]
    for key, value in summary(expected)["reward_model"].items():
        assert key == "accuracy_interval" or held_out[key] == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_its_reward_model_and_labels_load(release):
    shutil.copytree(RELEASES[release], ".", dirs_exist_ok=True)
    args = script.parse_args([*COMMON.split(), "--labels", "finished/ppo/labels.jsonl", "--trainable-layers", "None"])
    inputs = script.load_inputs(args)
    assert inputs.labels.counts()["read"] == 24
    assert inputs.labels.counts()["skipped"] == summary(Path("finished/ppo"))["labels"]["skipped"]
    model = script.load_scorer(args, inputs.codec, inputs.base, "--reward", "finished/ppo")
    rows = [row for row in metrics(Path("finished/ppo"), "samples.jsonl") if "<" not in row["response"]]
    assert rows
    for row in rows:
        tokens = script.pad([inputs.codec.encode(row["query"] + row["response"])])
        assert model(tokens, 1, 6).item() == pytest.approx(row["score"], abs=1e-4)


def test_the_digest_of_labels_is_taken_over_this_text():
    label = script.Label("best", array("i", [1]), [array("i", [2]), array("i", [3])], 1.0)
    assert repr(label) == (
        "Label(kind='best', query=array('i', [1]), responses=[array('i', [2]), array('i', [3])], target=1.0)"
    )
