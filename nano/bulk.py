"""Renders and encodes all of a phase's pictures before it trains, and keeps the latents for the next phase."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

from canvas360.storage import read_tensors, write_tensors
from model import Canvas360


@torch.no_grad()
def encode_rows(model: Canvas360, pictures: Callable[[int], Tensor], rows: int, cache: Path) -> Tensor:
    """`pictures(row)` is [..., 3, H, W]. Returns [rows, ..., C, h, w], in fp16 and on the CPU."""
    if not cache.exists():
        latents = []
        for row in trange(rows, desc="rendering", unit="row"):
            x = pictures(row)
            latents.append(model.encode(x.flatten(0, -4)).unflatten(0, x.shape[:-3]).half().cpu())
        write_tensors(cache, {"latents": torch.stack(latents).contiguous()}, {})
    return read_tensors(cache)[0]["latents"]
