"""Velocity circular padding (Section 3.2): ghost columns that show the model what lies across the seam.

Tensors are token grids [..., W, D]. With the real columns numbered 1..W:

    content         W | 1  2  ...  W | 1
    "velocity" ids  0 | 1  2  ...  W | W+1     the paper: neighbours by position too, and in the loss
    "copy" ids      W | 1  2  ...  W | 1       DiT360: ghosts are mere duplicates, outside the loss
    "none"              1  2  ...  W           stock FLUX

"copy" and "none" count from 0, as FLUX does.
"""

import torch
from torch import Tensor

PADDINGS = ("velocity", "copy", "none")


def add_ghosts(x: Tensor, padding: str) -> Tensor:
    """[..., W, D] -> [..., W + 2, D]. It pads both the input x_t and the target velocity."""
    return x if padding == "none" else torch.cat([x[..., -1:, :], x, x[..., :1, :]], dim=-2)


def column_ids(width: int, padding: str) -> Tensor:
    """The position id of each column, ghosts included."""
    if padding == "velocity":
        return torch.arange(width + 2)
    return add_ghosts(torch.arange(width)[:, None], padding)[:, 0]


def supervised(v: Tensor, padding: str) -> Tensor:
    """The columns of a padded velocity that the losses see."""
    return v[..., 1:-1, :] if padding == "copy" else v


def merge_ghosts(v: Tensor, padding: str) -> Tensor:
    """[..., W + 2, D] -> [..., W, D], for sampling. A ghost and its twin estimate one velocity: average them."""
    if padding == "none":
        return v
    merged = v[..., 1:-1, :].clone()
    merged[..., 0, :] = (v[..., 1, :] + v[..., -1, :]) / 2
    merged[..., -1, :] = (v[..., -2, :] + v[..., 0, :]) / 2
    return merged
