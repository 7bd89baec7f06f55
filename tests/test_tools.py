"""The tools as commands: from a wheel, and with mistakes."""

import importlib
import os
import re
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from helpers import ROOT, finish, start, write_rows

TOOLS = [path for path in sorted(ROOT.glob("benchmark/*.py")) if '__name__ == "__main__"' in path.read_text()]
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
# Without `site`, so that an editable install of this project is not found. Each tool gets a process of its own.
EACH = """
import gc, os, runpy, sys
sys.path.append(sys.argv[1])
import accelerate, joblib, matplotlib.figure, pydantic.main, scipy.stats, tyro
import transformers.modeling_layers, transformers.pytorch_utils
gc.freeze()  # or every child spends seconds on collecting these
for folder, target in zip(sys.argv[2::2], sys.argv[3::2]):
    if not os.fork():
        sys.path[:0] = [folder, "site"]
        sys.argv = [target, "--help"]
        try:
            runpy.run_path(target, run_name="__main__")
        except SystemExit as stop:
            sys.stdout.flush()
            os._exit(bool(stop.code))  # to take the interpreter apart takes as long as the help
        sys.exit("it did not show its help")
    assert not os.wait()[1], target
"""


def helps(pairs):
    output = finish(start("-I", "-S", "-c", EACH, sysconfig.get_path("purelib"), *(x for pair in pairs for x in pair)))
    return output.count("usage: ")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_every_tool_and_command_runs_with_the_installed_wheel(tmp_path):
    shutil.copytree(ROOT / "rlhf_tools", "source/rlhf_tools")
    for path in [*ROOT.glob("train_*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(path, "source")
    finish(start("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-t", "site", "./source"))
    shutil.rmtree("source")
    files = TOOLS + [path for path in sorted(ROOT.glob("examples/*.py")) if "script.main(" in path.read_text()]
    pairs = [(path.parent, path) for path in files] + [("site", f"site/bin/{name}") for name in COMMANDS]
    assert helps(pairs) == len(pairs) > 20 and Path("site/rlhf_tools/features/labelling/page.html").exists()
    assert Path("site/rlhf_tools/commands/lab/task/model/model.safetensors").exists()
    assert Path("site/rlhf_tools/commands/check/recorded/ppo_tldr/case.json").exists()


@pytest.mark.parametrize(
    ("command", "words", "cause"),
    [
        ("rlhf-convert", "missing.csv out.jsonl", "no such file"),
        ("rlhf-convert", "rows.jsonl rows.jsonl", "already exists"),
        ("rlhf-convert", "rows.jsonl nowhere/out.jsonl", "cannot write"),
        ("rlhf-evaluate", "./nowhere", "nowhere"),
        ("rlhf-evaluate", "broken", "args.json"),
        ("rlhf-export", "broken out", "args.json"),
        ("rlhf-lab", "nowhere.py", "must be a file"),
        ("rlhf-report", "nowhere", "holds no run"),
        ("rlhf-report", "broken", "args.json"),
        ("rlhf-sweep", "nowhere.py out", "must be a file"),
        ("rlhf-sweep", "rows.jsonl out --flags='", "cannot be split"),
        ("rlhf-sweep", "rows.jsonl rows.jsonl/out", "rows.jsonl"),
    ],
)
def test_a_mistake_gets_a_line(command, words, cause, monkeypatch, capsys):
    write_rows("rows.jsonl", [{"prompt": "a"}])
    Path("broken").mkdir()
    Path("broken/args.json").write_text("{")
    monkeypatch.setattr(sys, "argv", [command, *words.split()])
    with pytest.raises(SystemExit) as stop:
        importlib.import_module(COMMANDS[command].partition(":")[0]).main()
    error = capsys.readouterr().err
    assert stop.value.code == 2 and cause in error and error.count("\n") == 1


def test_the_index_lists_every_file():
    index = (ROOT / "benchmark/README.md").read_text()
    assert [path.name for path in ROOT.glob("benchmark/*.*") if path.name not in index + "README.md"] == []


def test_gpu_check_at_a_tiny_size():
    options = ["--tiny", "--batch-size", 2, "--precisions", "bf16", "--tests", "nothing_moves", "--no-compile"]
    output = finish(start(ROOT / "benchmark/gpu_check.py", *options))
    tests, rate = re.search(r"^\| bf16 \| (.*?) \| the default \| ([\d.]+) \|", output, re.MULTILINE).groups()
    assert tests == "2 passed" and float(rate) > 0
