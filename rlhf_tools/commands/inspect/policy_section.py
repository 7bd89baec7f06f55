"""What the policy has learned, token by token, and where it exploits its reward."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf_tools.commands.inspect.pieces import cards, text_line, visible
from rlhf_tools.commands.loaded_run import LoadedRun
from rlhf_tools.commands.markup import html_table, paragraph

EPISODES = 128
SHOWN = 12
VIEWS = {
    "kl": "KL: how much likelier the policy finds a token than the base model does, in nats",
    "value": "Value: the return that the critic expects just before the token",
    "advantage": "Advantage: how much better the token turned out than the critic expected",
}


def token_figures(run: LoadedRun, rollout: Any) -> dict[str, Tensor]:
    """(B, R) each. The advantages are PPO's before their whitening, with the run's last KL coefficient."""
    args = run.settings
    if run.metrics:
        rollout = replace(rollout, kl_coef=run.metrics[-1]["objective/kl_coef"])
    mask = rollout.episodes.mask
    rewards = run.script.whiten_rewards(args, rollout, mask) if args.whiten_rewards else rollout.rewards
    advantages = run.script.gae(rewards * mask, rollout.values, args.gamma, args.lam)
    return {"kl": rollout.logprobs - rollout.ref_logprobs, "value": rollout.values, "advantage": advantages}


def token_text(run: LoadedRun, token: int) -> str:
    return run.codec.continuing.decode([token])


def coloured(text: str, value: float, scale: float) -> str:
    """Blue above zero and orange below it. The number stands under the token too."""
    hue = 212 if value > 0 else 28
    lightness = 100 - 35 * min(abs(value) / scale, 1)
    style = f"background: hsl({hue} 90% {lightness:.0f}%)"
    content = f'<span class="text">{visible(text)}</span><small>{value:+z.1f}</small>'
    return f'<span class="token" style="{style}">{content}</span>'


def scores_note(rollout: Any, row: int) -> str:
    note = f"score {rollout.scores[row]:z.2f}"
    if rollout.penalized[row]:
        note += " (the penalty)"
    if rollout.judge_scores is not None:
        note += f", judge {rollout.judge_scores[row]:z.2f}"
    return note


def response_line(run: LoadedRun, rollout: Any, row: int, title: str) -> str:
    return text_line(f"{title}: {scores_note(rollout, row)}", run.codec.response_text(rollout.truncated[row].tolist()))


def sample_card(run: LoadedRun, before: Any, after: Any, figures: dict[str, Tensor], row: int) -> list[str]:
    mask = after.episodes.mask
    texts = [token_text(run, token) for token in after.episodes.responses[row][mask[row]].tolist()]
    views = ""
    for name, values in figures.items():
        scale = values[mask].abs().quantile(0.95).item() or 1.0
        tokens = (coloured(text, value, scale) for text, value in zip(texts, values[row].tolist(), strict=False))
        views += f'<span class="view {name}">{"".join(tokens)}</span>'
    note = f"After: {scores_note(after, row)}, KL {after.kl[row]:z.1f}"
    return [
        text_line("Query", after.episodes.queries[row].text),
        response_line(run, before, row, "Before"),
        f'<p><span class="note">{note}</span><br>{views}</p>',
    ]


def sample_parts(run: LoadedRun, before: Any, after: Any) -> list[str]:
    figures = token_figures(run, after)
    parts = ["<h3>Samples before and after</h3>", "<section>", paragraph("Show under each token its:")]
    for name, meaning in VIEWS.items():
        checked = " checked" * (name == "kl")
        parts.append(f'<input type="radio" name="view" id="{name}"{checked}><label for="{name}">{meaning}</label><br>')
    rows = range(min(SHOWN, len(after.scores)))
    return [*parts, cards([sample_card(run, before, after, figures, row) for row in rows]), "</section>"]


def word_parts(run: LoadedRun, after: Any) -> list[str]:
    mask = after.episodes.mask
    ratios = (after.logprobs - after.ref_logprobs)[mask]
    total = ratios.sum().item()
    parts = ["<h3>The words that carry the KL</h3>"]
    if total < 0.05 * len(mask):
        return [*parts, paragraph("The policy has hardly moved from the base model.")]
    by_token = defaultdict(list)
    for token, ratio in zip(after.episodes.responses[mask].tolist(), ratios.tolist(), strict=True):
        by_token[token].append(ratio)
    table = [["token", "share of the KL", "times sampled"]]
    for token in sorted(by_token, key=lambda token: -sum(by_token[token]))[:10]:
        table.append([repr(token_text(run, token)), f"{sum(by_token[token]) / total:.0%}", str(len(by_token[token]))])
    return [
        *parts,
        paragraph(f"In {len(mask)} responses, with a mean KL of {total / len(mask):.1f}."),
        html_table(table),
    ]


def disagreement_parts(run: LoadedRun, after: Any) -> list[str]:
    """Each scorer has a scale of its own, so both are standardised."""
    parts = ["<h3>Where the reward and the judge disagree</h3>"]
    if after.judge_scores is None:
        return [*parts, paragraph("This run has no --judge.")]
    excess = run.script.whiten(after.scores) - run.script.whiten(after.judge_scores)
    for title, sign in ("The reward likes these more than the judge does.", 1), ("And these less.", -1):
        rows = [row for row in (sign * excess).argsort(descending=True)[:4].tolist() if sign * excess[row] > 0.01]
        queries = after.episodes.queries
        parts.append(paragraph(title))
        parts.append(
            cards([[text_line("Query", queries[row].text), response_line(run, after, row, "After")] for row in rows])
        )
    return parts


@torch.no_grad()
def policy_section(run: LoadedRun) -> list[str]:
    parts = ["<h2>The policy</h2>"]
    if run.policy is None:
        return [*parts, paragraph("The run has saved no policy.")]
    queries = (run.held_out or run.queries)[:EPISODES]
    side = "held-out queries" if run.held_out else "queries that it has trained on, as none is held out"
    parts.append(paragraph(f"Fresh samples on {side}. The base model and the policy get the same random draws."))
    if run.has_other_code:
        parts.append(paragraph("The installed script samples and scores here, and not the run's own, which differs."))
    if not run.state:
        parts.append(paragraph("The run has no checkpoint, and so no critic: all values are 0."))
    before = run.respond(queries[:SHOWN], trained=False)
    after = run.respond(queries)
    return parts + sample_parts(run, before, after) + word_parts(run, after) + disagreement_parts(run, after)
