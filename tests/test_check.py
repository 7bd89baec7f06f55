"""rlhf-check on planted mistakes and on sound edits."""

import re
from pathlib import Path

import pytest

import train_policy_sentiment as script
from helpers import PLANTED, ROOT, write_rows
from rlhf_tools.commands.check import command, parity, properties

REWARD = ["--reward", f"{PLANTED}:vowels"]  # which spares the reward stage
SHAPE = '''Keep state in run.kept."""\n    return rollout\n'''
PENALTY = "    scores[penalized] = penalty_score(args, models.scorer, scores)\n"
LOSS = "terms = ppo_loss(args, log_ratio, advantages[rows], "
GAE = "advantages[:, t] += gamma * lam * advantages[:, t + 1]"
START = "    learner = ActorCritic(models.policy, models.critic)\n"
MEAN = "sum(SEEN) / len(SEEN)"


def shaping(*lines):
    return SHAPE, SHAPE.replace("    return rollout\n", "".join(f"    {line}\n" for line in lines))


# Each with the property that it must fail, and the copy's flags.
MISTAKES = {
    "unseeded noise": ("repeats", shaping("return replace(rollout, scores=rollout.scores + random.random())"), REWARD),
    "state outside run.kept": (
        "resumes",
        shaping("SEEN.append(rollout.scores.max())", f"return replace(rollout, scores=rollout.scores * {MEAN})"),
        REWARD,
    ),
    "a loss per process": (
        "on_two_processes",
        ("mask[rows]).sum() / mask.sum()", "mask[rows]).sum() / mask[rows].sum() / (1 + rows[0] % 2)"),
        REWARD,
    ),
    "noise per process": (
        "on_two_processes",
        (LOSS, LOSS.replace("advantages[rows]", "advantages[rows] + torch.randn_like(advantages[rows])")),
        REWARD,
    ),
    "whitening per micro-batch": (
        "in_micro_batches",
        (LOSS, LOSS.replace("advantages[rows]", "whiten(advantages[rows])")),
        REWARD,
    ),
    "a running mean in make_rollout": (
        "with_evaluations",
        (PENALTY, f"{PENALTY}    SEEN.append(scores.mean())\n    scores -= {MEAN}\n"),
        REWARD,
    ),
    "another temperature for the reference": (
        "starts_at_the_reference",
        ("models.reference(tokens, args.response_length)", "models.reference(tokens, args.response_length, 1.0)"),
        REWARD,
    ),
    "another temperature in the step": (
        "starts_at_the_reference",
        ("models.learner(tokens, args.response_length)", "models.learner(tokens, args.response_length, 1.0)"),
        REWARD,
    ),
    "a wrong sign": ("learns", ("    advantages = whiten(advantages,", "    advantages = -whiten(advantages,"), REWARD),
    "a hook that is not saved": (
        "saves_what_it_trained",
        (START, START + "    models.policy.model.model.norm.register_forward_hook(lambda _, __, out: -out)\n"),
        REWARD,
    ),
    "a reward model that pools": (
        "saves_what_it_trained",
        (
            "self.body(tokens).take_along_dim",
            "(self.body(tokens) * (tokens != PAD)[..., None]).cumsum(1).take_along_dim",
        ),
        [],
    ),
}
SOUND = {
    "a running scale in run.kept": shaping(
        'run.kept["scale"] = 0.9 * run.kept.get("scale", 1.0) + 0.1 * rollout.scores.std().item()',
        'return replace(rollout, scores=rollout.scores / run.kept["scale"])',
    ),
    "rejection sampling": shaping("return rollout.select(rollout.scores.argsort(stable=True)[4:])"),
    "AdamW with two rates": (
        "TensorFlowAdam(weights, eps=1e-5, fused=True)",
        "torch.optim.AdamW([{'params': weights[:-2]}, {'params': weights[-2:], 'lr': 1e-4}], eps=1e-6)",
    ),
    "top-k sampling": (
        '''stay the model's."""\n    return logprobs\n''',
        '''stay the model's."""\n    return logprobs.where(logprobs >= logprobs.topk(20)[0][:, -1:], -math.inf)\n''',
    ),
    "seeded noise": shaping("return replace(rollout, scores=rollout.scores + 0.1 * torch.randn_like(rollout.scores))"),
}


def copy_with(*edits):
    text = Path(script.__file__).read_text().replace("\nPAD = -1", "\nSEEN = []\nPAD = -1")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path("mine.py").write_text(text)
    return Path("mine.py")


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_its_property(name, tmp_path):
    function, edit, words = MISTAKES[name]
    (each,) = (each for each in properties.PROPERTIES if each.test.__name__ == function)
    fault = command.fault_of(command.set_up(copy_with(edit), words, tmp_path), each)
    assert fault and "crashed" not in fault


def test_five_sound_edits_in_one_copy_pass_and_depart_from_the_original(capsys):
    lines = [edit[1].removeprefix(SHAPE.partition("\n")[0] + "\n") for edit in SOUND.values() if edit[0] == SHAPE]
    chained = "".join(lines).replace("return ", "rollout = ").split("\n")
    others = [edit for edit in SOUND.values() if edit[0] != SHAPE]
    assert command.check(copy_with(shaping(*map(str.strip, chained), "return rollout"), *others), [])
    output = capsys.readouterr().out
    assert output.count("\nok ") == 7 and "departs from the recorded runs of the original, first in" in output


def test_a_failure_gives_its_cause_and_exit_code_1(monkeypatch, capsys):
    copy_with((GAE, "advantages[:, t] += undefined"))
    monkeypatch.setattr("sys.argv", ["rlhf-check", "mine.py", *REWARD])
    with pytest.raises(SystemExit, match="1"):
        command.main()
    assert re.match(r"(?s)FAIL  it runs.*in gae.*NameError", capsys.readouterr().out)


def test_an_example_on_the_reward_script_passes_with_its_own_column(capsys):
    labels = write_rows("labels.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c", "margin": 0.5}])
    assert command.check(ROOT / "examples/margin.py", ["--labels", labels])
    assert "train_reward_sentiment, which it imports, matches" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("edit", "first"),
    [
        ((GAE, GAE.replace(" * lam", "")), "ppo/returns/"),
        (("return -self.kl_coef * (", "return self.kl_coef * ("), "the rewards of update 1"),
        (("given / math.sqrt", "given * math.sqrt"), "the reward model's loss in step 1"),
    ],
)
def test_the_first_quantity_that_departs_is_named(edit, first, monkeypatch):
    monkeypatch.syspath_prepend(".")
    assert parity.first_departure(command.script_in(copy_with(edit))).startswith(first)
