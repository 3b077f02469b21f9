"""Rectified flow (Section 3.1): a straight path from data at t = 0 to noise at t = 1, and the way back."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import trange

Velocity = Callable[[Tensor, Tensor], Tensor]  # of x_t [B, ...] and t [B]
Solver = Callable[[Velocity, Tensor, Tensor], Tensor]  # (velocity, noise, times) -> data


def interpolate(x0: Tensor, x1: Tensor, t: Tensor) -> Tensor:
    """Eq. 1, for data x0 [B, ...], noise x1 and t [B]. The velocity along it is x1 - x0."""
    t = t.view(-1, *[1] * (x0.ndim - 1))
    return (1 - t) * x0 + t * x1


def shift_time(t: Tensor, shift: float) -> Tensor:
    """Bends 0..1 towards noise, for `shift` above 1."""
    return shift * t / (1 + (shift - 1) * t)


@dataclass(frozen=True)
class Schedule:
    """The times at which FLUX's solver stops: the keys of `scheduler_config.json`, with FLUX.1-dev's as defaults."""

    use_dynamic_shifting: bool = True
    shift: float = 3.0  # used only without dynamic shifting
    base_shift: float = 0.5  # this and the next are logarithms of the shift, at the two sizes below
    max_shift: float = 1.15
    base_image_seq_len: int = 256
    max_image_seq_len: int = 4096

    def times(self, steps: int, tokens: int) -> Tensor:
        """steps + 1 times from 1 to 0. Noise hides less of a larger picture, so it gets more steps near 1."""
        size = (tokens - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len)
        mu = self.base_shift + (self.max_shift - self.base_shift) * size  # not clamped, as in FLUX
        return shift_time(torch.linspace(1, 0, steps + 1), math.exp(mu) if self.use_dynamic_shifting else self.shift)


def solve(velocity: Velocity, x: Tensor, times: Tensor, order: int = 1, progress: bool = False) -> Tensor:
    """Follows velocity(x, t) from noise x [B, ...] at times[0] to times[-1], with one evaluation a step.

    Order 1 is Euler's method. Order 2 is DPM-Solver++(2M) (arXiv 2211.01095), which extrapolates the last two guesses
    of the data to the middle of the step, as measured in log signal-to-noise ratio.
    """
    times = times.to(x.device)
    dt = times.diff()
    h = -times.clamp(max=1).logit().diff()  # the steps in log((1 - t) / t). The first and the last are infinite
    previous = None
    for i in trange(len(dt), unit="step", leave=False, disable=None if progress else True):
        v = velocity(x, times[i].expand(len(x)))
        x0 = x - times[i] * v
        x = x + dt[i] * v
        if order == 2 and previous is not None and i < len(dt) - 1:
            x = x - dt[i] / times[i] * (x0 - previous) * h[i] / (2 * h[i - 1])
        previous = x0
    return x
