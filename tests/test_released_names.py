"""Programs that were written against a release, with names that the scripts no longer define themselves."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch

import train_policy_sentiment as script
import train_policy_tldr
import train_reward_sentiment
from helpers import PLANTED, assert_same_run, flags, load, train, write_rows


@dataclass
class Args(script.Args):
    note: Annotated[str, script.FREE] = ""


def ppo_as_released(args, inputs, run):
    models = script.make_models(args, inputs, script.reward_stage(args, inputs, run))
    learner = script.ActorCritic(models.policy, models.critic)
    models.prepared, optimizer = script.prepare(learner, script.make_adam(learner))
    training = script.Training(args, inputs, run, models, optimizer, before_update=script.retrain_if_due)
    for update in training.updates():
        episodes = script.sample(args, inputs.codec, models.policy, *script.draw_batch(args, inputs.queries, update))
        rollout = script.make_rollout(args, inputs.codec, models, episodes, training.kl_coef)
        steps = script.ppo_update(args, models, training.optimizer, rollout, update)
        training.record(rollout, steps, script.next_kl_coef(args, training.kl_coef, rollout.kl.mean().item()))
    return script.save_and_evaluate(args, inputs, run, models)


def test_the_released_loop_gives_todays_run_and_a_free_field_may_change(tiny, monkeypatch):
    options = dict(judge=f"{PLANTED}:faulty_vowels", eval_interval=2, initial_labels=12, retrainings=2, kl_target=1)
    monkeypatch.setenv("FAULT_AT", "5")
    with pytest.raises(SystemExit):
        script.main(flags(tiny, note="one", **options), Args, ppo_as_released)
    script.main(flags(tiny, note="another", resume=True, **options), Args, ppo_as_released)
    assert_same_run(Path("run"), train(tiny, output_dir="today", **options))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_the_blocks_can_still_be_called_directly(models, family):
    args, inputs = load(models[family], trainable_layers=1)
    model, body = inputs.base, inputs.base.body
    queries, uniforms = script.draw(1, "test", range(4), inputs.queries, 6)
    episodes = script.sample(args, inputs.codec, model, queries, uniforms)
    tokens, start = episodes.tokens, episodes.tokens.shape[1] - 6
    assert (
        body.fast and body.frozen_trunk and len(body.trunk_blocks) == 2 and model.has_bare_output_layer(tokens[:1, -4:])
    )
    torch.testing.assert_close(model.logprobs(body.predicting(tokens, 6)), model(tokens, 6)[1])
    torch.testing.assert_close(body(tokens, 6, branches=script.branches_of(tokens, start, 6)), body(tokens, 6))

    responses, logprobs, _, trunk = script.decode(
        model, torch.nn.functional.pad(inputs.codec.prompts(queries), (0, 6)), uniforms, False
    )
    torch.testing.assert_close((responses, logprobs), (episodes.responses, episodes.logprobs))
    layout, cache, slots = script.make_layout(tokens), {}, torch.arange(tokens.shape[1], device=tokens.device)
    torch.testing.assert_close(body.top(trunk, layout)[:, -6:], body(tokens, 6))
    window = layout.window(slots[:start], cache)
    hidden = body.top(body.trunk(tokens[:, :start], window), window)[:, -1:]
    token, *_ = script.decode_step(model, hidden, uniforms[:, 0], layout.window(slots[start : start + 1], cache))
    assert token[:, 0].tolist() == episodes.responses[:, 0].tolist()


def test_the_released_readers(tiny):
    args, inputs = load(tiny, held_out_fraction=0)
    Path("a.csv").write_text("Prompt,Chosen,Rejected,My Note\nab,c,d,e\n")
    ((where, row),) = script.read_rows("a.csv")
    assert (where, row) == ("line 2", {"prompt": "ab", "chosen": "c", "rejected": "d", "mynote": "e"})
    label = script.parse_label(args, inputs.codec, script.standard_layout(row), Counter())
    assert label.responses == script.read_labels(args, inputs.codec, script.read_rows("a.csv")).trained[0].responses
    assert inputs.codec.texts(script.pad([label.query, *label.responses])) == ["ab", "c", "d"]
    Path("a.txt").write_text("one\ntwo\n")
    for rows in script.read_rows("a.txt", plain_text=True), script.query_rows(args, "a.txt"):
        assert [row["query"] for _, row in rows] == ["one", "two"]
    book = write_rows("book.jsonl", [{"text": "A line.\n" * 4000}])
    assert len(list(script.book_windows(script.Args(max_queries=5), book, script.read_rows(book)))) == 5
    assert script.split_key(label.query) == tuple(label.query) and script.text_hash(label.query) in label.query.origins
    assert train_policy_tldr.clean_text("cnndm", "``a''", legacy=True) == "``a''"


def test_other_released_helpers(tiny):
    args, inputs = load(tiny)
    assert (
        script.correlations("score", torch.tensor([[1.0], [2], [4]]), torch.tensor([1.0, 2, 3]))["rank_correlation"]
        == 1
    )
    assert script.accuracy_interval(np.ones(1), [script.Label("best", [1], [], 0)]) == 1
    assert script.changed_settings(args, vars(args) | {"seed": 9, "threads": 7}, {}) == ["--seed was 9, now 1"]
    assert script.function_scorer("f", lambda queries, responses: [len(responses[0])])(["a"], ["bc"]) == [2]
    assert (
        script.suitable_rows(16) >= 32
        and script.wanted_columns(args) == {}
        and "script" in script.read_code(args, None)
    )
    assert script.has_adapter(script.add_lora(script.Args(lora_rank=2), script.clone(inputs.base.model)))
    assert train_reward_sentiment.moments("x", torch.ones(2)) == {"x/mean": 1, "x/var": 0}
    with pytest.raises(script.UserError, match="at most 1"):
        script.check_range("--lam", 2, script.notes_on(script.Share)[0])
    with script.borrowed_process():
        assert script.PROCESS.signalled_at is None
    assert not hasattr(script, "never_released")
