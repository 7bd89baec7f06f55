"""rlhf-inspect, load_run, and the findings."""

import html
import math
import random
import re
import signal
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
from rlhf_tools.commands.inspect import token_views
from rlhf_tools.commands.inspect.command import inspect
from rlhf_tools.commands.inspect.pieces import text_line
from rlhf_tools.commands.markup import html_page
from rlhf_tools.commands.report import command as report
from rlhf_tools.runs import findings
from rlhf_tools.runs.findings import findings_of

FUNCTIONS = """
def constant(queries, responses):
    return [1] * len(responses)
def blanks(queries, responses):
    return [-len("".join(response.split())) for response in responses]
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
    ("options", "expected", "flag"),
    [
        (dict(reward="f.py:constant"), ["There is no signal"], "--reward"),
        (
            LONG | dict(reward="f.py:one_letter", kl_target=1),
            ["KL has run away", "collapsed to repeats", "repeat themselves"],
            "--kl-coef",
        ),
        (LONG | dict(reward="f.py:blanks"), ["collapsed to blanks"], "--kl-coef"),
        (LONG | dict(reward="f.py:no_vowels", judge=f"{PLANTED}:vowels"), ["exploits its reward"], "--initial-labels"),
        (dict(reward=f"{PLANTED}:vowels", truncate_text="."), ["Most responses get the penalty"], "--response-length"),
    ],
)
def test_a_planted_fault_ends_the_terminals_output_and_heads_the_page(tiny, options, expected, flag, capsys):
    Path("f.py").write_text(FUNCTIONS)
    folder = train(tiny, **{"judge": ...} | options)
    lines = re.findall("Finding: (.*)", capsys.readouterr().out)
    assert all(any(finding in line for line in lines) for finding in expected) and flag in " ".join(lines)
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
    middle, deviation = script.target_statistics(load_run(folder).labels.trained)
    mean = sum(map(math.prod, zip(counts, predicted, strict=True))) / sum(counts)
    assert mean == pytest.approx(middle + deviation * summary(folder)["reward_model"]["score_mean"], abs=0.01)


def test_the_page_in_a_browser(tiny, page):
    hostile = "<img src=x onerror=\"document.title='run'\">"
    Path("f.py").write_text(FUNCTIONS)
    folder = train(tiny, judge="f.py:one_letter", num_labels=200, reward_lr=3e-3, **LONG)
    data = folder / "prepared_data.jsonl"
    data.write_text(re.sub('"text":"', lambda _: '"text":"' + hostile.replace('"', '\\"') + "w" * 90, data.read_text()))
    record = script.read_json(folder / "args.json")
    record["digests"]["prepared_data"] = script.checksum(data)
    script.write_json(folder / "args.json", record)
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

    page.locator("section .card").nth(5).scroll_into_view_if_needed()
    expect(page.locator(".switch")).to_be_in_viewport()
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
    assert ("Not checked: the policy" in text) == ("None of the usual" not in text) == (at == 1)
    assert "It has not finished: it stopped" in text and ("Calibration" in text) == (
        "Samples before and after" in text
    ) == (at > 1)


@pytest.mark.parametrize("example", [dpo, ensemble, best_of_n])
def test_a_run_of_an_example_is_inspected(tiny, example):
    script.main(flags(tiny, num_labels=40), example.Args, getattr(example, example.__name__))
    text = text_of(Path("run"))
    assert ("most wrong" in text) == (example is not dpo) and ("trains no weights" in text) == (example is best_of_n)
    assert ("Samples before and after" in text) == (example is not best_of_n)
    assert ("Advantage" in text) == (example is ensemble)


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


def test_advice_fits_the_numbers():
    def course(kl):
        return findings.Course({"kl_target": 8}, [], {"loop_rate": 0}, {"loop_rate": 0.25, "kl": kl})

    advice = [findings.loops(course(kl)) for kl in (1, 8, 12)]
    assert "would not help" in advice[0] and "--kl-coef" not in advice[0]
    assert "lower --kl-target" in advice[1] and "higher --kl-coef" in advice[2]
    found = [
        findings.at_chance({"labels": {"held_out": 40}, "reward_model": {"correlation": x}}) for x in (-0.84, 0.1, 0.5)
    ]
    assert "backwards" in found[0] and "chance" not in found[0] and "at chance" in found[1] and found[2] is None


def test_a_reward_model_at_chance_is_said_before_ppo_and_on_the_page_of_a_killed_run(tiny, monkeypatch, capsys):
    rows = [row | {"sample0": "a", "sample1": "b"} for row in metrics(tiny, "queries.jsonl")[:100]]
    labels = write_rows("labels.jsonl", [row | {"best": best} for row in rows for best in (0, 1)])
    monkeypatch.setattr(script, "ppo_update", lambda *_: signal.default_int_handler(0, None))
    with pytest.raises(SystemExit):
        train(tiny, labels=labels, num_labels=..., held_out_fraction=0.3)
    assert "at chance" in capsys.readouterr().out
    text = text_of(Path("run"))
    assert "at chance" in text and "stopped before its first update" in text and "None of the usual" not in text


def test_only_labels_that_it_gets_wrong_are_listed_as_wrong(tiny):
    rows = [row | {"chosen": "a", "rejected": "b"} for row in metrics(tiny, "queries.jsonl")]
    folder = train(
        tiny, train_reward_sentiment, labels=write_rows("labels.jsonl", rows), num_labels=..., reward_lr=1e-2
    )
    text = text_of(folder)
    assert "It gets 0 wrong" in text and "label's choice" not in text.partition("most wrong")[2]
    assert "always choosing the longest" in text and "by a 95% interval" in text


def test_tokens_make_whole_characters_run_in_their_direction_and_show_what_was_not_scored(page):
    codec = script.Codec(script.gpt2_tokenizer(), script.gpt2_tokenizer())
    text = "ok 😀 “日本” Привет שלום"
    tokens = codec.encode(text)
    pieces = token_views.pieces_of(codec, tokens)
    assert "".join(piece.text for piece in pieces) == text and len(pieces) < len(tokens)
    view = token_views.token_view("kl", pieces, [1.0] * len(tokens), 1, scored=pieces[-1].places.start)
    page.set_content(html_page("", [f"<section>{view}</section>", text_line("Before", "")]))
    assert sum(map(float, page.locator("small").all_inner_texts())) == len(tokens)
    first, last = (page.locator(".token", has_text=letter).bounding_box()["x"] for letter in "שם")
    assert last < first and page.locator(".unscored").count() == 1
    expect(page.locator("p .text")).to_have_text("(empty)")


def test_a_report_on_a_phone_shows_every_side_whole(page, monkeypatch):
    monkeypatch.setattr(report, "plot", lambda *_: b"")
    baseline = str(ROOT / "benchmark/baseline")
    report.report(baseline, (baseline,), Path("out"), names=("a long name for the baseline", "the candidate"))
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(Path("out/report.html").resolve().as_uri())
    edges = page.evaluate("[...document.querySelectorAll('td')].map(cell => cell.getBoundingClientRect().right)")
    assert len(edges) > 100 and max(edges) <= 400
    assert page.evaluate("[...document.querySelectorAll('td')].every(cell => cell.scrollWidth <= cell.clientWidth)")
