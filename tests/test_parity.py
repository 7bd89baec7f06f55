"""Replays recorded runs of OpenAI's TensorFlow code. PARITY_CASES=DIR replays the case folders in DIR instead."""

import json
import os
from pathlib import Path

import pytest

import train_policy_sentiment
import train_policy_tldr
import train_reward_sentiment
import train_reward_tldr
from rlhf_tools.commands.check import parity

FOLDER = Path(os.environ.get("PARITY_CASES", parity.RECORDED)).resolve()
CASES = {path.parent: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*/case.json"))}
POLICY_SCRIPTS = [train_policy_sentiment, train_policy_tldr]
ALL_SCRIPTS = [*POLICY_SCRIPTS, train_reward_sentiment, train_reward_tldr]


def cases(kind):
    return [pytest.param(folder, id=folder.name) for folder, case in CASES.items() if case["kind"] == kind]


def assert_parity(script, folder, micro_batch_size, last):
    distances = dict(parity.comparisons(script, folder, micro_batch_size=micro_batch_size))
    assert {name: distance for name, distance in distances.items() if not distance <= 1e-4} == {}
    assert {last, "the trained weight transformer.wte.weight"} <= distances.keys()


def test_every_case_is_replayed():
    assert CASES, f"no */case.json in {FOLDER}"
    assert {case["kind"] for case in CASES.values()} <= {"ppo", "reward"}


@pytest.mark.parametrize("micro_batch_size", [1, 5, 1024])
@pytest.mark.parametrize("script", POLICY_SCRIPTS)
@pytest.mark.parametrize("folder", cases("ppo"))
def test_ppo(script, folder, micro_batch_size):
    last = f"the KL coefficient after update {len(CASES[folder]['updates']) - 1}"
    assert_parity(script, folder, micro_batch_size, last)


@pytest.mark.parametrize("micro_batch_size", [3, 1024])
@pytest.mark.parametrize("script", ALL_SCRIPTS)
@pytest.mark.parametrize("folder", cases("reward"))
def test_reward(script, folder, micro_batch_size):
    assert_parity(script, folder, micro_batch_size, "the reward model's bias after training")


def test_queries():
    script = train_policy_sentiment
    path = FOLDER / "queries.jsonl"
    rows = script.read_jsonl(path if path.exists() else Path(__file__).with_name("parity_queries.jsonl"))
    assert rows
    for row in rows:
        tokens = script.Codec(script.gpt2_tokenizer()).encode(row["text"])
        start, end = ([] if row[name] is None else [row[name]] for name in ("start_token", "end_token"))
        query = script.trim_query(tokens, row["query_length"], start, end)
        assert query == script.unpadded(row["query"] or []), row["text"]
