"""Did my change help? Compares groups of runs over seeds, and exits with 1 if a candidate is worse.

rlhf-report benchmark/baseline runs/mine
"""

import base64
import csv
import difflib
import html
import io
import math
import re
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlhf_tools.command_line import run_tool
from rlhf_tools.errors import UserError
from rlhf_tools.intervals import mean_interval, plus_minus
from rlhf_tools.run_records import Group, Record, load_group
from rlhf_tools.verdict import caveats, common_scale, judge, setting_values, smoothed

Table = list[list[str]]
FIGURE = "![Curves](report.png)"
FRONTIER = " against KL"
SECTIONS = {"eval": 0, "objective": 1, "elapsed": 3}  # the order of the panels
COUNTERS = ("global_step", "elapsed/episodes", "elapsed/updates", "elapsed/steps/serial", "elapsed/steps/total")
STYLE = """body{font:15px/1.45 system-ui,sans-serif;max-width:1200px;margin:2em auto;padding:0 1em;color:#222}
table{border-collapse:collapse}td,th{border-bottom:1px solid #ddd;padding:.3em .8em;text-align:left;vertical-align:top;
white-space:pre-wrap;overflow-wrap:anywhere}td:first-child{min-width:12em}img{max-width:100%}
pre{background:#f6f6f4;padding:1em;overflow:auto;max-height:30em}
.better{color:#17803d}.worse{color:#c22}.inconclusive{color:#946200}"""


def series(run: Record, metric: str) -> dict[float, float]:
    """By episodes; in the reward stage by labels trained on."""
    if metric.startswith("train_reward/"):
        size = run.settings.get("reward_batch_size", 1)
        return {(row["global_step"] + 1) * size: row[metric] for row in run.reward_steps if metric in row}
    rows = run.evaluations if metric.startswith("eval/") else run.updates
    return {row["elapsed/episodes"]: row[metric] for row in rows if row.get(metric) is not None}


def metric_names(groups: list[Group]) -> list[str]:
    rows = [
        row for group in groups for run in group.finished for row in run.updates + run.reward_steps + run.evaluations
    ]
    names = {name for row in rows for name, value in row.items() if isinstance(value, int | float)} - set(COUNTERS)
    return sorted(names, key=lambda name: (SECTIONS.get(name.partition("/")[0], 2), name))


def draw_metric(axes: Axes, group: Group, metric: str, color: str) -> None:
    curves = [series(run, metric) for run in group.finished]
    if steps := sorted({step for curve in curves for step in curve}):
        steps = steps[:: math.ceil(len(steps) / 500)]
        mean, margin = np.array([mean_interval([curve[x] for curve in curves if x in curve]) for x in steps]).T
        axes.plot(steps, mean, color=color, marker="." if len(steps) < 10 else "")
        axes.fill_between(steps, mean - margin, mean + margin, color=color, alpha=0.15, linewidth=0)
    axes.set_xlabel("labels" if metric.startswith("train_reward/") else "episodes")


def draw_frontier(axes: Axes, group: Group, metric: str, color: str) -> None:
    for run in group.finished:
        if series(run, metric):
            axes.plot(*(smoothed(run, name, math.inf) for name in ("objective/kl", metric)), color=color, alpha=0.7)
    axes.set_xlabel("KL, a line per seed")


def seed_count(group: Group) -> str:
    return f"{len(group.finished)} seed{'s' * (len(group.finished) != 1)}"


def plot(groups: list[Group], panels: list[str], form: str = "png") -> bytes:
    columns, lines = min(4, len(panels)), math.ceil(len(panels) / 4)
    figure = Figure((3.5 * columns, 2.6 * lines + 0.4), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, place)
        axes.set_title(panel, fontsize=10, parse_math=False)
        for index, group in enumerate(groups):
            (draw_frontier if panel.endswith(FRONTIER) else draw_metric)(
                axes, group, panel.removesuffix(FRONTIER), f"C{index}"
            )
    handles = [axes.plot([], [], color=f"C{index}")[0] for index in range(len(groups))]
    labels = [f"{group.name} ({seed_count(group)})".replace("$", r"\$") for group in groups]
    figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(image := io.BytesIO(), format=form)
    return image.getvalue()


def final_values(groups: list[Group], metrics: list[str]) -> Table:
    def cell(group: Group, metric: str) -> str:
        curves = [list(series(run, metric).values()) for run in group.finished]
        finals = [float(np.mean(curve[-max(1, len(curve) // 5) :])) for curve in curves if curve]
        return plus_minus(*mean_interval(finals), ".3g", ".2g") if finals else ""

    return [
        ["metric", *(g.name for g in groups)],
        *([metric, *(cell(g, metric) for g in groups)] for metric in metrics),
    ]


def held_out_values(groups: list[Group]) -> Table:
    """Of each run's final policy and its reward model."""

    def cell(group: Group, name: str) -> str:
        values = [results[name] for results in map(final_results, group.finished) if name in results]
        return plus_minus(*mean_interval(values), ".3g", ".2g") if values else ""

    found = dict.fromkeys(name for group in groups for run in group.finished for name in final_results(run))
    names = sorted(found, key=lambda name: not name.startswith("judge"))
    return [["held out", *(g.name for g in groups)], *([name, *(cell(g, name) for g in groups)] for name in names)]


def final_results(run: Record) -> dict[str, float]:
    return run.held_out | {f"reward_model/{name}": value for name, value in run.reward_model.items()}


def seeds_csv(groups: list[Group]) -> str:
    """A row per finished run. A spreadsheet would take a text that starts with = for a formula."""
    runs = [(group, run) for group in groups for run in group.finished]
    names = list(dict.fromkeys(name for _, run in runs for name in final_results(run)))
    rows: list[list[object]] = [["group", "run", "seed", *names]]
    rows += [[g.name, run.name, run.settings.get("seed"), *map(final_results(run).get, names)] for g, run in runs]
    table = csv.writer(text := io.StringIO())
    table.writerows([re.sub(r"^(?=[-=+@\t\r])", "'", x) if isinstance(x, str) else x for x in row] for row in rows)
    return text.getvalue()


def code_diff(baseline: Group, candidate: Group) -> str:
    """Between the first run of each."""
    before, after = (next((run.code for run in group.runs if run.code), None) for group in (baseline, candidate))
    if before is None or after is None:
        return f"{(baseline if before is None else candidate).name} has no copy of its code."
    lines: list[str] = []
    for role in (x for x in before | after if not x.startswith("rlhf_tools.") or (x in before and x in after)):
        old, new = (code.get(role, "").splitlines() for code in (before, after))
        lines += difflib.unified_diff(old, new, f"{baseline.name}: {role}", f"{candidate.name}: {role}", lineterm="")
    return "\n".join(lines) or f"{candidate.name} has the baseline's code."


def differing_settings(groups: list[Group]) -> Table:
    overall, each = setting_values([run for g in groups for run in g.runs]), [setting_values(g.runs) for g in groups]
    rows = [[name, *(", ".join(values.get(name, [])) for values in each)] for name in overall if len(overall[name]) > 1]
    return [["setting", *(group.name for group in groups)], *rows]


def side_by_side(groups: list[Group]) -> Table:
    """Each group's first run, after training: on the same queries where there are some."""
    answers = [
        {
            row["query"]: row["response"]
            for run in group.finished[:1]
            for row in run.samples
            if row.get("stage") == "after"
        }
        for group in groups
    ]
    queries = list(dict.fromkeys(query for column in answers for query in column))
    queries.sort(key=lambda query: -sum(query in column for column in answers))
    return [
        ["query", *(g.name for g in groups)],
        *([q[-300:], *(column.get(q, "") for column in answers)] for q in queries[:12]),
    ]


def html_table(table: Table) -> str:
    tags = ["th"] + ["td"] * (len(table) - 1)
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, table, strict=True)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>" if table[1:] else "<p>None.</p>"


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$@#~&]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    rows = [
        list(map(markdown_text, table[0])),
        ["---"] * len(table[0]),
        *(map(markdown_text, row) for row in table[1:]),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if table[1:] else ""


def report(
    baseline: str,
    candidates: tuple[str, ...] = (),
    /,
    output_dir: Path | None = None,
    wandb_report: str | None = None,
    names: tuple[str, ...] = (),
) -> None:
    """Compare each of CANDIDATES with BASELINE. Each is a folder of runs, or wandb:ENTITY/PROJECT?KEY=VALUE&KEY=VALUE.

    Args:
        output_dir: Where report.html, .md, .png, .pdf and .csv go. None: a new folder under runs/.
        wandb_report: Also publish the panels in this ENTITY/PROJECT, to which the runs were tracked.
        names: What to call the baseline and each candidate.
    """
    groups = [load_group(source) for source in (baseline, *candidates)]
    if len(names) not in (0, len(groups)):
        raise UserError(f"--names needs {len(groups)} names: the baseline's, then each candidate's.")
    for group, name in zip(groups, names, strict=False):
        group.name = name
    if not (metrics := metric_names(groups)):
        raise UserError("no run has finished. " + " ".join(caveats(groups)))
    verdicts, notes = [(group.name, judge(groups[0], group)) for group in groups[1:]], caveats(groups)
    frontiers = [name + FRONTIER for name in ("objective/judge", "objective/score") if name in metrics]
    scale = common_scale([run for group in groups for run in group.finished if run.updates]) or "objective/score"
    main = [name for name in (scale, "objective/kl", "objective/distinct_bigrams") if name in metrics] or metrics[:1]
    leading = [name for name in [scale.replace("objective/", "eval/")] if name in metrics]
    panels = (leading + main)[:3] + [scale + FRONTIER] * (scale in metrics)
    headline = plot(groups, panels)
    method = "; ".join(f"{group.name}: {seed_count(group)}" for group in groups) + ". Figures are means over seeds."
    if any(len(group.finished) > 1 for group in groups):
        method += " ± and the shaded bands are 95% intervals of the mean, from Student's t."
    settings = differing_settings(groups)
    held_out = held_out_values(groups)
    diffs = [code_diff(groups[0], group) for group in groups[1:]]

    def image(content: bytes) -> str:
        return f'<img alt="Curves" src="data:image/png;base64,{base64.b64encode(content).decode()}">'

    page = [f'<!doctype html><meta charset="utf-8"><title>Regression report</title><style>{STYLE}</style>']
    page += [f"<h1>Regression report</h1><p>Baseline: {html.escape(groups[0].name)}</p>"]
    page += [
        f'<p>{html.escape(name)}: <b class="{v.word}">{v.word}</b>. {html.escape(v.reason)}.</p>'
        for name, v in verdicts
    ]
    page += ["<ul>", *(f"<li>{html.escape(note)}</li>" for note in notes), "</ul>"]
    page += [f"<h2>Held out</h2><p>{html.escape(method)}</p>", html_table(held_out)]
    page += [
        image(headline),
        "<h2>Code that differs</h2>" * bool(diffs),
        *(f"<pre>{html.escape(d)}</pre>" for d in diffs),
    ]
    page += [
        "<h2>Settings that differ</h2>",
        html_table(settings),
        "<h2>Samples</h2>",
        html_table(side_by_side(groups)),
    ]
    page += [
        "<h2>Every metric</h2>",
        image(plot(groups, metrics + frontiers)),
    ]
    page += ["<h2>Final values</h2><p>Over the last fifth of each run.</p>", html_table(final_values(groups, metrics))]
    text = [f"**{v.word}**: {markdown_text(name)}. {markdown_text(v.reason)}." for name, v in verdicts]
    text += [
        FIGURE,
        *map(markdown_text, [method, *notes]),
        *map(markdown_table, (held_out, final_values(groups, main), settings)),
    ]
    for diff in diffs:
        fence = "`" * (3 + max(map(len, re.findall("`*", diff))))  # longer than any in the code
        text.append(f"{fence}diff\n{diff}\n{fence}" if "\n" in diff else markdown_text(diff))

    folder = output_dir or Path("runs", time.strftime("report-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True, exist_ok=True)
    texts = {"html": "\n".join(page), "md": "\n\n".join(text).strip() + "\n", "csv": seeds_csv(groups)}
    for suffix, content in texts.items():
        (folder / f"report.{suffix}").write_bytes(content.encode(errors="replace"))  # a query may hold half an emoji
    (folder / "report.png").write_bytes(headline)
    (folder / "report.pdf").write_bytes(plot(groups, panels, "pdf"))
    print(
        *(f"{name}: {v.word}; {v.reason}." for name, v in verdicts),
        *notes,
        f"Report: {folder / 'report.html'}",
        sep="\n",
    )
    if wandb_report:
        from rlhf_tools.wandb_report import publish

        summary = "\n\n".join(part for part in text if part != FIGURE)
        print(
            "In wandb:",
            publish(wandb_report, groups, metrics, [name.removesuffix(FRONTIER) for name in frontiers], summary),
        )
    if any(verdict.word == "worse" for _, verdict in verdicts):
        sys.exit(1)


def main() -> None:
    run_tool(report)


if __name__ == "__main__":
    main()
