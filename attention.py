"""softmax(q kᵀ / sqrt(d)) v, by the fastest way for the device.

On a GPU, torch's own choice is the best one: cuDNN's kernel on an H100, unless that cuDNN is old enough to
have known faults, and else FlashAttention. There is never a mask, which would rule both out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHORT = 2048  # tokens. Up to here, the scores of a few heads are small


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[B, heads, N, head width], all four."""
    if q.is_cpu and q.dtype == torch.bfloat16 and q.shape[2] <= SHORT:  # there the fused kernel is slow
        fours = zip((q * q.shape[-1] ** -0.5).split(4, 1), k.split(4, 1), v.split(4, 1), strict=True)
        return torch.cat([(q4 @ k4.mT).softmax(-1) @ v4 for q4, k4, v4 in fours], 1)
    return F.scaled_dot_product_attention(q, k, v)
