"""Fitting a model on a device: blocks that there is no room for stay in their files, and visit for their turn.

Weights arrive here mapped from disk, in the type that they were saved in. A visiting block is copied and
converted for each call, so it computes exactly what a resident one does, and RAM holds no second copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

GB = 10**9
CPU_ROOM = 4 * GB  # on a CPU, converting a large block takes little time beside running it


class Part(NamedTuple):
    model: nn.Module
    blocks: Sequence[nn.Module]
    dtype: torch.dtype


def size(module: nn.Module, dtype: torch.dtype) -> int:
    return sum(weight.numel() for weight in module.parameters()) * dtype.itemsize


def room_on(device: torch.device, limit: float | None, working: int) -> float:
    """Bytes for weights, once `working` bytes are set aside. `limit` is the user's, in GB."""
    if limit is not None:
        return limit * GB - working
    if device.type == "cpu":
        return CPU_ROOM
    free = torch.mps.recommended_max_memory() if device.type == "mps" else torch.accelerator.get_memory_info(device)[0]
    return 0.95 * free - working


def copy_to(weight: nn.Parameter, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(weight.to(device).to(dtype), requires_grad=False)  # the device converts faster than the CPU


def visit(block: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """New parameters take the place of the old ones, as autograd may hold on to them for the backward pass."""
    home = [(layer, *named) for layer in block.modules() for named in layer.named_parameters(recurse=False)]

    def arrive(*_: object) -> None:
        for layer, name, weight in home:
            setattr(layer, name, copy_to(weight, device, dtype))

    def leave(*_: object) -> None:
        for layer, name, weight in home:
            setattr(layer, name, weight)

    block.register_forward_pre_hook(arrive)
    block.register_forward_hook(leave, always_call=True)  # checkpointing ends a recomputation with an exception


def place(parts: Sequence[Part], device: torch.device, room: float) -> None:
    """Blocks stay on the device for as long as there is room, earlier parts' first. All other layers always do."""
    sizes = [(block, part.dtype, size(block, part.dtype)) for part in parts for block in part.blocks]
    room -= sum(size(part.model, part.dtype) for part in parts) - sum(each for *_, each in sizes)
    if sum(each for *_, each in sizes) > room:
        room -= max(each for *_, each in sizes)  # the visitor's
    away: set[nn.Module] = set()
    for block, dtype, each in sizes:
        room -= each
        if room < 0:
            visit(block, device, dtype)
            away.update(block.modules())
    moved: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for part in parts:
        for layer in (layer for layer in part.model.modules() if layer not in away):
            for name, weight in list(layer.named_parameters(recurse=False)):
                if weight not in moved:
                    moved[weight] = copy_to(weight, device, part.dtype)
                setattr(layer, name, moved[weight])
