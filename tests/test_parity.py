"""Replays recorded runs of OpenAI's TensorFlow code. PARITY_CASES=DIR replays the case folders in DIR instead."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import train_policy_sentiment
import train_policy_tldr
import train_reward_sentiment
import train_reward_tldr

RECORDED = Path(__file__).parent / "parity"
FOLDER = Path(os.environ.get("PARITY_CASES", RECORDED)).resolve()
CASES = {path.parent: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*/case.json"))}
POLICY_SCRIPTS = [train_policy_sentiment, train_policy_tldr]
ALL_SCRIPTS = [*POLICY_SCRIPTS, train_reward_sentiment, train_reward_tldr]


def cases(kind):
    return [pytest.param(folder, case, id=folder.name) for folder, case in CASES.items() if case["kind"] == kind]


def close(actual, expected, what):
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, msg=lambda text: f"{what}: {text}")


def named_weights(body, **heads):
    """Our parameters under the names in the recordings."""
    return {f"transformer.{name}": weight for name, weight in body.model.named_parameters()} | heads


def reward_weights(model):
    heads = {"reward_head.weight": model.head.weight, "reward_head.bias": model.head.bias}
    return named_weights(model.body, reward_gain=model.gain, reward_bias=model.bias, **heads)


def load_weights(ours, path):
    recorded = load_file(path)
    for name, weight in ours.items():
        weight.data.copy_(recorded[name])


def compare_weights(ours, path):
    recorded = load_file(path)
    assert ours.keys() == recorded.keys()
    for name, weight in ours.items():
        close(weight, recorded[name], name)


def language_model(script, case, temperature=1.0):
    config = transformers.GPT2Config(**case["gpt2_config"], bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained("random")
    model = script.load_pretrained(transformers.AutoModelForCausalLM, "random")
    return script.LanguageModel(model, None, temperature)


def reward_model(script, case, path):
    model = script.RewardModel(language_model(script, case).body, script.rng(0, "overwritten"))
    load_weights(reward_weights(model), path)
    return model


def unpadded(rows, settings):
    return [[token for token in row if token != settings["pad_token"]] for row in rows]


def replay(script, monkeypatch, args, codec, model, recorded, settings):
    """The real decode loop, with the recorded tokens in place of its random draws."""
    monkeypatch.setattr(script, "pick", lambda probs, uniforms: uniforms[:, 0].long())
    forced = script.pad(recorded["responses"]).float()[..., None].expand(-1, -1, 2)
    return script.sample(args, codec, model, unpadded(recorded["queries"], settings), forced)


def test_every_case_is_replayed():
    assert CASES, f"no */case.json in {FOLDER}"
    assert {case["kind"] for case in CASES.values()} <= {"ppo", "reward"}


@pytest.mark.parametrize("micro_batch_size", [1, 5, 1024])
@pytest.mark.parametrize("script", POLICY_SCRIPTS)
@pytest.mark.parametrize(("folder", "case"), cases("ppo"))
def test_ppo(script, folder, case, micro_batch_size, monkeypatch):
    settings, adaptive = case["settings"], case["settings"]["adaptive_kl"] or {}
    same_name = "query_length response_length temperature kl_coef total_episodes batch_size lr vf_coef cliprange "
    same_name += "cliprange_value gamma lam whiten_rewards truncate_after"
    args = script.Args(
        **{name: settings[name] for name in same_name.split()},
        penalty_score=settings["penalty_reward_value"],
        minibatches=settings["nminibatches"],
        ppo_epochs=settings["noptepochs"],
        kl_target=adaptive.get("target"),
        kl_horizon=adaptive.get("horizon"),
        micro_batch_size=micro_batch_size,
    )
    affixes = settings["query_prefix_tokens"], settings["query_suffix_tokens"]
    codec = script.Codec(None, *affixes, truncate=settings["truncate_token"])
    monkeypatch.setattr(codec, "decode", str)
    base = language_model(script, case, args.temperature)
    load_weights(named_weights(base.body), folder / "policy_before.safetensors")
    policy, critic = script.clone(base), script.Critic(base.body, separate=False)
    trained = named_weights(policy.body, **{f"value_head.{n}": w for n, w in critic.head.named_parameters()})
    load_weights(trained, folder / "policy_before.safetensors")
    models = script.Models(policy, critic, base, reward_model(script, case, folder / "reward.safetensors"))
    optimizer, kl_coef = script.make_adam(torch.nn.ModuleList([policy, critic])), args.kl_coef

    for update, recorded in enumerate(case["updates"]):
        episodes = replay(script, monkeypatch, args, codec, policy, recorded, settings)
        rollout = script.make_rollout(args, codec, models, episodes, kl_coef)
        for name in "logprobs", "values", "ref_logprobs", "scores", "rewards":
            close(getattr(rollout, name), recorded[name], name)
        truncated = rollout.truncated.masked_fill(rollout.truncated == script.PAD, settings["pad_token"])
        assert truncated.tolist() == recorded["truncated_responses"]
        steps = script.ppo_update(args, models, optimizer, rollout, update)
        close([step["loss/total"] for step in steps], recorded["loss_per_epoch"], "loss_per_epoch")
        row = script.update_metrics(args, codec, rollout, steps, update, kl_coef)
        for name, value in recorded["metrics"].items():
            close(row[name], value, name)
        kl_coef = script.next_kl_coef(args, kl_coef, row["objective/kl"])
        close(kl_coef, recorded["kl_coef_after"], "kl_coef_after")
    compare_weights(trained, folder / "policy_after.safetensors")


@pytest.mark.parametrize("micro_batch_size", [3, 1024])
@pytest.mark.parametrize("script", ALL_SCRIPTS)
@pytest.mark.parametrize(("folder", "case"), cases("reward"))
def test_reward(script, folder, case, micro_batch_size, monkeypatch):
    settings, codec = case["settings"], script.Codec(None)
    args = script.Args(reward_lr=settings["lr"], reward_batch_size=settings["batch_size"])
    args.query_length, args.response_length = settings["query_length"], settings["response_length"]
    args.micro_batch_size = micro_batch_size
    monkeypatch.setattr(script, "to_tokens", lambda codec, row, clean=None: unpadded([row], settings)[0])
    labels = [script.parse_label(args, codec, script.standard_layout(row), Counter()) for row in case["labels"]]
    base, model = language_model(script, case), reward_model(script, case, folder / "reward_before.safetensors")
    optimizer = script.make_adam(model)

    def normalize(recorded, mean, std):
        close([mean, std], [recorded["target_mean"], recorded["target_std"]], "target")
        episodes = replay(script, monkeypatch, args, codec, base, recorded, settings)
        script.normalize(args, codec, model, episodes, mean, std)
        close([model.gain.item(), model.bias.item()], [recorded["gain"], recorded["bias"]], "gain and bias")

    normalize(case["normalize_before"], *script.target_statistics(labels))
    schedule = script.reward_schedule(args, len(labels), script.rng(0, "order"))
    for (_, lr), recorded in zip(schedule, case["batches"], strict=True):
        assert lr == pytest.approx(recorded["lr"])
        loss = script.reward_step(args, model, optimizer, [labels[row] for row in recorded["rows"]], lr)
        close(loss, recorded["loss"], "loss")
    normalize(case["normalize_after"], 0.0, 1.0)
    compare_weights(reward_weights(model), folder / "reward_after.safetensors")


def test_queries():
    script = train_policy_sentiment
    path = FOLDER / "queries.jsonl" if (FOLDER / "queries.jsonl").exists() else RECORDED / "queries.jsonl"
    rows = script.read_jsonl(path)
    assert rows
    for row in rows:
        tokens = script.gpt2_codec().encode(row["text"])
        query = script.trim_query(tokens, row["query_length"], row["start_token"], row["end_token"])
        assert query == [token for token in row["query"] or [] if token != script.OPENAI_PAD], row["text"]
