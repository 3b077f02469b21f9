"""The two things that make fp16 safe for FLUX: headroom for large activations, and a scale for small gradients."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEADROOM = 32  # a power of two, so it rounds nothing. More would take too much of the gradients' range


class WideLinear(nn.Linear):
    """A layer that writes to the residual stream, which in FLUX passes fp16's largest number, 65504.

    In fp16 it multiplies a shrunken input, and restores the size in fp32. Clipping would lose the value,
    and its gradient too.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype != torch.float16:
            return super().forward(x)
        return F.linear(x / HEADROOM, self.weight).float() * HEADROOM + self.bias


@dataclass
class LossScale:
    """The loss is multiplied by `value` before the backward pass, so that its gradients don't round to zero."""

    value: float = 2.0**16
    calm_steps: int = 0

    def shrink(self) -> bool:
        """After gradients overflowed. False if that can't be the scale's doing."""
        if self.value <= 1:
            return False
        self.value, self.calm_steps = self.value / 2, 0
        return True

    def grow(self) -> None:
        """After each good step. Now and then, it tries a larger scale."""
        self.calm_steps += 1
        if self.calm_steps == 200:
            self.value, self.calm_steps = min(2 * self.value, 2.0**32), 0
