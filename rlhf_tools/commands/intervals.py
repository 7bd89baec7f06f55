"""95% confidence intervals, as a centre and a half-width. With one observation the half-width is NaN."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    if len(values) < 2:
        return float(values[0]), math.nan
    return float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def plus_minus(centre: float, half_width: float, form: str = "z.2f", width_form: str = "") -> str:
    """Without an interval where there is none."""
    return f"{centre:{form}}" + ("" if math.isnan(half_width) else f" ± {half_width:{width_form or form}}")


def difference_interval(
    baseline: Sequence[float], candidate: Sequence[float], level: float = 0.95
) -> tuple[float, float]:
    """Welch's interval for the candidate's mean less the baseline's."""
    difference = float(np.mean(candidate) - np.mean(baseline))
    if min(len(baseline), len(candidate)) < 2:
        return difference, math.nan
    variances = [float(np.var(group, ddof=1)) / len(group) for group in (baseline, candidate)]
    if not sum(variances):
        return difference, 0.0
    freedom = sum(variances) ** 2 / (variances[0] ** 2 / (len(baseline) - 1) + variances[1] ** 2 / (len(candidate) - 1))
    return difference, float(stats.t.ppf((1 + level) / 2, freedom) * math.sqrt(sum(variances)))
