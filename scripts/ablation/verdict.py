"""The rule for a verdict: a 95% confidence interval of the paired differences, one for each training seed.

Seeds differ in their adapters' initial weights, their data order, their test rooms and their sampling noise. So the
interval covers the chance in training and in sampling alike.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch.distributions import StudentT


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def t_quantile(degrees_of_freedom: int) -> float:
    """The 97.5th percentile of Student's t, by integrating its density."""
    step = 1e-4
    t = torch.arange(step / 2, 13, step, dtype=torch.float64)
    share_below = 0.5 + StudentT(degrees_of_freedom).log_prob(t).exp().cumsum(0) * step
    return float(t[share_below >= 0.975][0])


def interval(values: Sequence[float]) -> Interval:
    mean = fmean(values)
    if len(values) == 1:
        return Interval(mean, -math.inf, math.inf)
    margin = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Interval(mean, mean - margin, mean + margin)


def gain(treatment: Sequence[float], control: Sequence[float], higher_is_better: bool) -> Interval:
    """By how much the treatment is better, seed by seed."""
    sign = 1 if higher_is_better else -1
    return interval([sign * (a - b) for a, b in zip(treatment, control, strict=True)])


def verdict(gain: Interval, style: str) -> str:
    """In Markdown. `style` is the format of the measure's figures."""
    if gain.low > 0:
        return "**holds**"
    if gain.high < 0:
        return "**the opposite holds**"
    if gain.high == math.inf:  # one seed rules nothing out
        return "**can't tell**"
    return f"**can't tell**: a gain over {gain.high:{style}} is ruled out"
