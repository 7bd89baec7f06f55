"""Labels collected during PPO, and --labeler."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import train_policy_sentiment as script
import train_reward_tldr
from helpers import PLANTED, assert_same_run, metrics, refusal, summary, train

ONLINE = dict(initial_labels=12, num_labels=36, retrainings=3, total_episodes=64)


@given(st.integers(1, 500), st.integers(1, 19), st.integers(1, 100), st.integers(19, 999))
def test_the_schedule_is_the_papers(updates, retrainings, first, more):
    options = dict(initial_labels=first, num_labels=first + more, retrainings=retrainings)
    rounds = script.label_rounds(script.Args(total_episodes=updates, batch_size=1, **options))
    assert [row for _, rows in rounds for row in rows] == list(range(first + more)) and len(rounds) == retrainings + 1
    sizes = [len(rows) for _, rows in rounds[1:]]
    assert max(sizes) - min(sizes) <= 1
    for update, rows in rounds[1:]:
        due = [first + more * (1 - (1 - n / updates) ** 2) for n in (update - 1, update)]
        assert due[0] < rows.stop + 1 and (rows.stop <= due[1] + 1e-6 or update == updates - 1)


def test_online_labels_are_of_the_current_policy_and_staleness_is_logged(tiny, monkeypatch):
    accuracies, evaluate = [], script.evaluate_reward_model

    def record(args, model, labels):
        accuracies.append((len(labels), evaluate(args, model, labels).get("accuracy")))
        return evaluate(args, model, labels)

    offline = metrics(train(tiny, output_dir="offline", num_labels=36), "labels.jsonl")
    monkeypatch.setattr(script, "evaluate_reward_model", record)
    folder = train(tiny, lr=1e-2, **ONLINE)
    online = metrics(folder, "labels.jsonl")
    assert online[:12] == offline[:12] and online[-8:] != offline[-8:] and len(online) == 36
    rows = [row for row in metrics(folder) if "labels/count" in row]
    assert [(row["global_step"], row["labels/count"]) for row in rows] == [(2, 20), (4, 28), (7, 36)]
    assert [row["labels/stale_accuracy"] for row in rows] == [accuracy for _, accuracy in accuracies[1::2]]
    assert all(count <= 8 for count, _ in accuracies[1::2]) and len(summary(folder)["rounds"]) == 4


@pytest.mark.parametrize("at", [5, 15, 33])
def test_a_stopped_labeler_is_never_asked_twice(tiny, monkeypatch, at):
    options = ONLINE | dict(labeler=f"{PLANTED}:faulty_labeler")
    unbroken = train(tiny, output_dir="unbroken", **options)
    Path("calls").unlink()
    monkeypatch.setenv("FAULT_AT", str(at))
    with pytest.raises(SystemExit):
        train(tiny, **options)
    assert len(metrics(Path("run"), "labels.jsonl")) == at - 1
    assert_same_run(train(tiny, resume=True, **options), unbroken)
    assert len(Path("calls").read_text()) == 37


@pytest.mark.parametrize("at", [4, 8, 10])
def test_resuming_inside_a_retraining(tiny, monkeypatch, at):
    unbroken, calls, step = train(tiny, output_dir="unbroken", save_interval=2, **ONLINE), [], script.reward_step

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == at:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(script, "reward_step", interrupted)
    with pytest.raises(SystemExit):
        train(tiny, save_interval=2, **ONLINE)
    assert_same_run(train(tiny, resume=True, save_interval=2, **ONLINE), unbroken)


def test_skips_are_counted(tiny):
    Path("mine.py").write_text("def ask(q, c):\n    return [None if n % 3 == 0 else n % 4 for n in range(len(q))]\n")
    results = summary(train(tiny, train_reward_tldr, labeler="mine.py:ask"))
    assert (
        results["labels"]["read"],
        results["labels"]["skipped"],
    ) == (24, 8)


@pytest.mark.parametrize(
    ("answers", "cause", "kept"),
    [("[1, 4]", "answered 4", 1), ("[1, 2]", "2 answers to 24", 2), ("[0] * 25", "more", 24)],
)
def test_a_faulty_labeler_loses_no_answer(tiny, capsys, answers, cause, kept):
    Path("mine.py").write_text(f"def ask(q, c):\n    return {answers}\n")
    message = refusal(capsys, tiny, labeler="mine.py:ask")
    assert cause in message and "mine.py:ask" in message and len(metrics(Path("run"), "labels.jsonl")) == kept
