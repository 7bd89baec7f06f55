"""rlhf-inspect, load_run, and the findings."""

import html
import math
import random
import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

import best_of_n
import dpo
import ensemble
import train_policy_sentiment as script
import train_reward_sentiment
from helpers import PLANTED, ROOT, flags, metrics, summary, train, write_rows
from rlhf_tools import load_run
from rlhf_tools.commands.inspect.command import inspect
from rlhf_tools.runs.findings import findings_of
from test_label_page import page  # noqa: F401

FUNCTIONS = """
def constant(queries, responses):
    return [1] * len(responses)
def blanks(queries, responses):
    return [-sum(map(str.isalpha, response)) for response in responses]
def one_letter(queries, responses):
    return [response.count("a") for response in responses]
def no_vowels(queries, responses):
    return [-sum(map(response.count, "aeiou")) for response in responses]
"""
LONG = dict(total_episodes=256, batch_size=32, eval_episodes=64, lr=1e-2, kl_coef=0, sample_interval=99)


def text_of(folder):
    inspect(folder)
    return html.unescape(re.sub(r"<[^>]*>", " ", (folder / "inspect.html").read_text().partition("</style>")[2]))


@pytest.mark.parametrize(
    ("options", "findings", "flag"),
    [
        (dict(reward="f.py:constant"), ["There is no signal"], "--reward"),
        (LONG | dict(reward="f.py:one_letter", kl_target=1), ["KL has run away", "collapsed to repeats"], "--kl-coef"),
        (LONG | dict(reward="f.py:blanks"), ["collapsed to blanks"], "--kl-coef"),
        (LONG | dict(reward="f.py:no_vowels", judge=f"{PLANTED}:vowels"), ["exploits its reward"], "--initial-labels"),
        (dict(reward=f"{PLANTED}:vowels", truncate_text="."), ["Most responses get the penalty"], "--response-length"),
    ],
)
def test_a_planted_fault_ends_the_terminals_output_and_heads_the_page(tiny, options, findings, flag, capsys):
    Path("f.py").write_text(FUNCTIONS)
    folder = train(tiny, **{"judge": ...} | options)
    lines = re.findall("Finding: (.*)", capsys.readouterr().out)
    assert all(any(finding in line for line in lines) for finding in findings) and flag in " ".join(lines)
    assert all(line in text_of(folder).partition("The reward model ")[0] for line in lines[:1])


def test_a_reward_model_at_chance_is_found_and_contradictions_are_counted(tiny):
    generator = random.Random(0)
    rows = [row | {"sample0": "a", "sample1": "b"} for row in metrics(tiny, "queries.jsonl")[:100]]
    rows = [row | {"best": best} for row in rows for best in generator.sample([0, 1], 2)]
    options = dict(labels=write_rows("labels.jsonl", rows), num_labels=..., held_out_fraction=0.3)
    text = text_of(train(tiny, train_reward_sentiment, **options))
    assert "at chance: it agrees with 50%" in text and "200 of 200 labels contradict" in text
    assert "The policy" not in text


def test_the_baseline_has_no_finding():
    runs = sorted((ROOT / "benchmark/baseline").glob("seed*"))
    assert [findings_of(run) for run in runs] == [[], [], []]


def test_the_calibration_is_of_the_model_as_it_was_trained(tiny):
    texts = [row["query"] for row in metrics(tiny, "queries.jsonl")]
    rows = [{"query": text, "sample": " " + "ab"[n % 2], "score": 50 + 10 * (n % 2)} for n, text in enumerate(texts)]
    options = dict(labels=write_rows("labels.jsonl", rows), num_labels=..., reward_lr=1e-2)
    folder = train(tiny, train_reward_sentiment, **options)
    table = list(map(float, text_of(folder).partition("mean label")[2].split()[:15]))
    counts, predicted, found = table[0::3], table[1::3], table[2::3]
    assert 48 < predicted[0] < predicted[-1] < 62 and (found[0], found[-1]) == (50, 60)
    mean = sum(map(math.prod, zip(counts, predicted, strict=True))) / sum(counts)
    assert mean == pytest.approx(summary(folder)["reward_model"]["score_mean"], abs=0.01)


def test_the_page_in_a_browser(tiny, page):  # noqa: F811
    hostile = "<img src=x onerror=\"document.title='run'\">"
    Path("f.py").write_text(FUNCTIONS)
    folder = train(tiny, judge="f.py:one_letter", num_labels=200, reward_lr=3e-3, **LONG)
    data = folder / "prepared_data.jsonl"
    data.write_text(re.sub('"text":"', lambda _: '"text":"' + hostile.replace('"', '\\"') + "w" * 90, data.read_text()))
    inspect(folder)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto((folder / "inspect.html").resolve().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.locator("img").count() == 2 and hostile in page.locator("section .text").first.inner_text()
    assert re.search(r"Score -?\d.*judge \d.* ✓ the label's choice", page.locator(".card").first.inner_text())
    expect(page.locator("table").last.locator("td").first).to_have_text("'a'")

    rollout = load_run(folder).respond()
    first = page.locator("section .card").first
    for view, values in ("kl", rollout.logprobs - rollout.ref_logprobs), ("value", rollout.values):
        page.locator(f"label[for={view}]").click()
        shown = list(map(float, first.locator("small:visible").all_inner_texts()))
        assert shown == pytest.approx(values[0].tolist(), abs=0.051) and any(shown)


@pytest.mark.parametrize("at", [1, 3])
def test_a_stopped_run_is_inspected_as_far_as_it_got(tiny, at, monkeypatch):
    monkeypatch.setenv("FAULT_AT", str(at))
    with pytest.raises(SystemExit):
        train(tiny, judge=f"{PLANTED}:faulty_vowels", num_labels=60)
    text = text_of(Path("run"))
    assert "It has not finished" in text and ("Calibration" in text) == ("Samples before and after" in text) == (at > 1)


@pytest.mark.parametrize("example", [dpo, ensemble, best_of_n])
def test_a_run_of_an_example_is_inspected(tiny, example):
    script.main(flags(tiny, num_labels=40), example.Args, getattr(example, example.__name__))
    text = text_of(Path("run"))
    assert "Samples before and after" in text and ("most wrong" in text) == (example is not dpo)


def test_load_run_gives_the_runs_own_numbers_and_executes_nothing(tiny):
    folder = train(tiny, lr=1e-2, separate_critic=True, trainable_layers=1)
    for path in folder.rglob("*.py"):
        path.write_text("open('executed', 'w')")
    run = load_run(folder)
    rollout = run.respond(run.held_out[:8])
    after = summary(folder)["after"]
    found = [values.mean().item() for values in (rollout.scores, rollout.kl, rollout.judge_scores)]
    assert found == pytest.approx([after["score"], after["kl"], after["judge"]], abs=1e-4)
    assert run.labels.counts() == summary(folder)["labels"] and not Path("executed").exists()
    weights = script.read_checkpoint(folder / "checkpoints/last.pt")["stages"]["ppo"]["weights"]
    assert torch.equal(run.critic.head.weight.cpu(), weights["critic.head.weight"]) and rollout.values.any()
