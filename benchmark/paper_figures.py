"""Draws what paper.py has measured beside the paper's own figures, which were read off Ziegler et al. 2019."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

Points = dict[str, np.ndarray]  # for each series, (settings, seeds, 2) KLs and rewards

# Figure 3, as (KL, reward). The reward is on the scale of the paper's own classifier, so only the order carries over.
PAPERS_OPTIMUM = [(0.03, 0.37), (0.25, 0.83), (1.0, 1.6), (2.13, 2.37), (4.04, 3.34), (5.92, 4.07), (7.83, 4.63)]
PAPERS_RUNS = {
    "direct": [(2.0, 0.63), (4.0, 1.55), (6.0, 2.51), (8.0, 3.26), (12.0, 4.42), (16.1, 5.31), (20.1, 5.99)],
    "60000 labels": [(2.0, 1.02), (4.0, 1.88), (6.0, 2.5), (8.0, 3.05), (12.0, 3.89), (16.0, 4.69), (20.0, 5.14)],
    "20000 labels": [(2.0, 1.03), (4.0, 1.7), (6.0, 2.2), (8.0, 2.58), (12.0, 3.46), (16.0, 3.9), (20.0, 4.08)],
    "5000 labels": [(2.0, 0.83), (4.0, 1.39), (6.0, 1.75), (8.0, 2.02), (12.0, 2.32), (16.0, 2.66), (19.9, 2.81)],
    "direct, 64M episodes": [
        (2.0, 1.33),
        (4.0, 2.4),
        (5.9, 3.21),
        (8.0, 3.91),
        (12.0, 4.99),
        (16.0, 5.8),
        (20.0, 6.38),
    ],
}
# Figure 4, for sentiment: the percentage of people who preferred the policy, by the number of labels.
PAPERS_WIN_RATES = {200: 51.9, 500: 74.9, 1000: 84.4, 2500: 86.2, 5000: 87.9, 10_000: 86.8, 20_000: 87.1}


def draw_frontier(path: Path, optimum: np.ndarray, points: Points) -> None:
    figure = Figure((9.6, 4.6), layout="constrained")
    ours, papers = figure.subplots(1, 2)
    ours.plot(*optimum.T, "k--", label="optimal")
    for (name, runs), marker in zip(points.items(), "o" + "sv^Dx" * len(points), strict=False):
        (line,) = ours.plot(*runs.mean(1).T, marker=marker, label=name)
        ours.plot(*runs.reshape(-1, 2).T, marker, color=line.get_color(), alpha=0.3, markersize=4)
    ours.set(title="Here (faint: each seed)", xlabel="KL (nats)", ylabel="the judge's score, held out")
    papers.plot(*np.transpose(PAPERS_OPTIMUM), "k--", label="optimal")
    for (name, series), marker in zip(PAPERS_RUNS.items(), "osv^D", strict=False):
        papers.plot(*np.transpose(series), marker=marker, label=name)
    papers.set(title="The paper's Figure 3", xlabel="KL (nats)", ylabel="the score of its own classifier")
    for axes in ours, papers:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3, frameon=False)
    figure.savefig(path)


def draw_win_rates(path: Path, rates: dict[int, list[float]]) -> None:
    """`rates` has each seed's share of wins, by the number of ratings."""
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="labels", ylabel="wins over the base model (%)", ylim=(35, 100))
    percent = 100 * np.array(list(rates.values()))
    axes.plot(list(rates), percent.mean(1), "C0o-", label="here: film ratings, by a judge (faint: each seed)")
    axes.plot(list(rates), percent, "C0o", alpha=0.3, markersize=4)
    axes.plot(*zip(*PAPERS_WIN_RATES.items(), strict=True), "C1s-", label="the paper's Figure 4: by people")
    axes.axhline(50, color="grey", linewidth=0.5)
    axes.legend(loc="lower right")
    figure.savefig(path)
