"""A script alone, with only the six packages and what they install, and the rules that the package follows."""

import importlib
import pkgutil
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import rlhf_tools
from helpers import PLANTED, ROOT, STARTUP, assert_same_run, finish, flags, free_port, metrics, start, train, write_rows

SIX = ("torch", "transformers", "accelerate", "datasets", "tyro", "wandb")
OPTIONS = dict(judge=f"{PLANTED}:faulty_vowels", total_episodes=32, save_interval=1, trainable_layers=2)


def installed_with(names):
    found, waiting = set(), list(map(Requirement, names))
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), frozenset(wanted.extras))) not in found:
            found.add(key)
            for needed in map(Requirement, metadata.requires(wanted.name) or ()):
                if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in ("", *wanted.extras)):
                    waiting.append(needed)
    return {name for name, _ in found}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """An environment in which nothing else can be imported."""
    allowed = installed_with(SIX)
    owners = metadata.packages_distributions().items()
    hidden = {module for module, names in owners if not allowed & set(map(canonicalize_name, names))}
    hidden = {name for name in hidden if name.isidentifier() and name[0] != "_"} - sys.stdlib_module_names
    assert {"scipy", "peft", "joblib", "matplotlib", "chardet"} <= hidden
    folder = tmp_path_factory.mktemp("alone")
    blocked = sorted(hidden | {"rlhf_tools", "train_policy_sentiment"})
    block = f"import sys\nsys.modules.update(dict.fromkeys({blocked}))\n"
    (folder / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + block)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def copy():
    return shutil.copy(ROOT / "train_policy_sentiment.py", "mine.py")


def test_a_copy_alone_runs_on_two_processes_tracks_and_resumes_with_or_without_the_package(tiny, copy, alone):
    def launch(code, **environment):
        command = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
        command += ["--main_process_port", free_port(), copy, *flags(tiny, track=True, resume=True, **OPTIONS)]
        return finish(start(*command, ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="", **alone, **environment), code)

    output = launch(None, FAULT="nan", FAULT_AT="3")
    assert output.count("Preset small") == 1 and "finite number" in output
    shutil.copytree("run", "with_package", symlinks=True)
    assert "Resuming from" in launch(0)
    whole = train(tiny, output_dir="whole", **OPTIONS)
    assert_same_run(Path("run"), whole, 1e-4)
    assert_same_run(train(tiny, output_dir="with_package", resume=True, **OPTIONS), whole, 1e-4)
    assert len(list(Path("run").glob("wandb/offline-run-*"))) == 2
    assert Path("run/script.py").read_text() == Path(copy).read_text()


def test_a_run_that_had_the_package_resumes_alone_and_what_needs_the_package_is_refused(tiny, copy, alone, monkeypatch):
    rows = [{"query": x["query"], "chosen": "aei", "rejected": "b", "id": 7} for x in metrics(tiny, "queries.jsonl")]
    Path("queries.txt").write_text("".join(f"{row['query']}\n" for row in rows))
    options = OPTIONS | dict(labels=write_rows("labels.jsonl", rows), queries="queries.txt")
    monkeypatch.setenv("FAULT_AT", "2")
    with pytest.raises(SystemExit):
        train(tiny, **options)
    Path("table.csv").write_text("prompt,chosen,rejected\na,b,c\n")
    write_rows("echo.jsonl", [{"prompt": "a cat", "chosen": "a cat is", "rejected": "a cat was"}])
    write_rows("input.jsonl", [{"input": "two and two", "sample": "four", "score": 1}])
    needy = [dict(chat=True), dict(lora_rank=2), dict(compile=True), dict(labeler=f"{PLANTED}:most_vowels")]
    needy += [dict(labels=name) for name in ("table.csv", "echo.jsonl", "input.jsonl")]
    commands = [flags(tiny, output_dir="refused", **changes) for changes in needy] + [
        flags(tiny, resume=True, **options)
    ]
    Path("each.py").write_text(f"""
import mine
for words in {commands}:
    try:
        mine.main(words)
    except SystemExit as stop:
        print("exit", stop.code)
""")
    output = finish(start("each.py", **alone))
    assert output.count("exit 2") == len(re.findall("Error: .*pip install", output)) == len(needy), output
    assert "Resuming from" in output and not Path("refused").exists()
    assert_same_run(Path("run"), train(tiny, output_dir="whole", **options), 1e-4)


def test_every_module_imports_and_only_the_commands_import_a_script():
    modules = [found.name for found in pkgutil.walk_packages(rlhf_tools.__path__, "rlhf_tools.")]
    modules.remove("rlhf_tools.extras")  # it only refuses
    helpers = [name for name in modules if not name.startswith("rlhf_tools.commands")]
    check = f"import sys, {', '.join(helpers)}; print([x for x in sys.modules if x.startswith('train_')])"
    assert finish(start("-c", check)).splitlines()[-1] == "[]" and len(helpers) > 15
    assert all(map(importlib.import_module, modules))
