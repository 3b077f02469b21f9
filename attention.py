"""softmax(q kᵀ / sqrt(d)) v, by the fastest way for the device.

On a GPU, torch's own choice is the best one: cuDNN's kernel on an H100, unless that cuDNN is old enough to
have known faults, and else FlashAttention. There is never a mask, which would rule both out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHORT = 1024  # tokens. Up to here, the whole matrix of scores is small


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[B, heads, N, head width], all four."""
    if q.is_cpu and q.dtype == torch.bfloat16 and q.shape[2] <= SHORT:  # nano's case, where the fused kernel is slow
        return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v)
