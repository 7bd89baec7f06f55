"""The four scripts as texts: what they share, and that each stands alone."""

import ast
import itertools
import re
import runpy
import shutil
import tomllib
from pathlib import Path

import pytest

import sync_scripts
from helpers import PLANTED, ROOT, finish, flags, start, summary

SCRIPTS = [ROOT / name for name in sync_scripts.SCRIPTS]


@pytest.mark.parametrize(("one", "other"), list(itertools.combinations(SCRIPTS, 2)), ids=lambda path: path.stem)
def test_shared_text_is_equal(one, other):
    assert sync_scripts.differences(one, other) == [], "run benchmark/sync_scripts.py on the script that you changed"


def test_sync_copies_a_change_with_its_helper_and_import(tmp_path):
    for path in [*SCRIPTS, ROOT / "pyproject.toml"]:
        shutil.copy(path, tmp_path)
    source, *others = (tmp_path / path.name for path in SCRIPTS)
    text = source.read_text().replace("import sys\n", "import sys\nimport textwrap\n")
    text = text.replace("def say(", "def wrapped(text: str) -> str:\n    return textwrap.fill(text)\n\n\ndef say(")
    source.write_text(text.replace("tqdm.write(text)", "tqdm.write(wrapped(text))"))
    assert [sync_scripts.differences(source, other) for other in others] == [["say"]] * 3
    sync_scripts.sync(source)
    for other in others:
        assert sync_scripts.differences(source, other) == []
        undone = other.read_text().replace("import textwrap\n", "", 1).replace("(wrapped(text))", "(text)")
        helper = "def wrapped(text: str) -> str:\n    return textwrap.fill(text)\n\n\n"
        assert helper in undone and "import textwrap" in other.read_text()
        assert undone.replace(helper, "") == (ROOT / other.name).read_text()


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_every_flag_is_explained_and_read(path):
    text = path.read_text()
    body = ast.parse(sync_scripts.definitions(text)["Args"]).body[0].body
    for node, following in itertools.pairwise(body):
        if isinstance(node, ast.AnnAssign):
            name = node.target.id
            assert isinstance(following, ast.Expr) and following.value.value, f"{name} has no help"
            # exp_name is only recorded, for reports to group by.
            assert name == "exp_name" or re.search(rf"\b(args|given|self)\.{name}\b", text), f"{name} is never read"


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_reader_meets_nothing_before_it_is_defined(path):
    definitions = sync_scripts.definitions(path.read_text())
    names = list(definitions)
    for index, name in enumerate(names):
        used = {node.id for node in ast.walk(ast.parse(definitions[name])) if isinstance(node, ast.Name)}
        assert not used & set(names[index + 1 :]) & {n for n in names if n[0].isupper() or "_" in n}, name


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_every_definition_is_used(path):
    text = path.read_text()
    assert [name for name in sync_scripts.definitions(text) if len(re.findall(rf"\b{name}\b", text)) == 1] == []


def test_a_script_runs_alone_under_the_launcher(tiny, tmp_path):
    shutil.copy(ROOT / "train_policy_sentiment.py", "mine.py")
    words = flags(tiny, preset=..., output_dir="runs/caf\xe9")  # which this terminal cannot show
    laptop = dict(PYTHONIOENCODING="ascii", CUDA_VISIBLE_DEVICES="")
    output = finish(start("-m", "accelerate.commands.launch", "mine.py", *words, **laptop))
    ours = output[output.index("Preset ") :]
    assert "mock labels" in ours and "before    after" in ours
    assert not re.search("Warning|Loading|Writing model", ours)
    (folder,) = (tmp_path / "runs").iterdir()
    promised = "args.json metrics.jsonl reward_metrics.jsonl samples.jsonl labels.jsonl summary.json curves.png policy"
    assert {path.name for path in folder.iterdir()} >= {*promised.split(), "reward_model"}


def test_the_documented_change_applies_and_learns(tiny):
    text = SCRIPTS[0].read_text()
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/modify.md").read_text(), re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    Path("leave_one_out.py").write_text(text)
    options = dict(reward=f"{PLANTED}:vowels", total_episodes=320, batch_size=32, lr=5e-3, vf_coef=0, eval_episodes=64)
    runpy.run_path("leave_one_out.py")["main"](flags(tiny, **options))
    results = summary(Path("run"))
    assert results["after"]["score"] > results["before"]["score"] + 1


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmark/*.py")), ids=lambda path: path.stem)
def test_a_tool_finds_the_scripts_without_an_install(path):
    before_the_scripts, *rest = re.split(r"(?m)^(?:import|from) train_(?:policy|reward)", path.read_text())
    assert not rest or "from checkout import" in before_the_scripts


def test_the_package_is_the_four_scripts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    stems = sorted(path.stem for path in SCRIPTS)
    assert project["tool"]["setuptools"] == {"py-modules": stems, "packages": []}
    assert project["project"]["scripts"] == {stem: f"{stem}:main" for stem in stems}
