"""Where and in what precision things run: one process, or one of torchrun's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def say(text: str) -> None:
    """Prints once, however many ranks there are."""
    if rank() == 0:
        print(text, flush=True)


def pick_device(name: str | None = None) -> torch.device:
    """The named device, else the accelerator, else the CPU. Each rank takes the accelerator of its own number."""
    name = name or str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if name != "cpu" and ":" not in name:
        name += f":{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name} can't be used: {str(error).splitlines()[0]}") from error


def sampling_precision(device: torch.device) -> str:
    """bf16 where it is fast: on accelerators, but for NVIDIA cards from before Ampere."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "fp16"
    return "fp32" if device.type == "cpu" else "bf16"


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins torchrun's other processes, if there are any."""
    if ranks() == 1:
        yield
        return
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    for patient in (False, True):  # connects both groups now, while the ranks are together
        from_all_ranks([], patient)
    yield
    dist.destroy_process_group()
    patient_group.cache_clear()


@cache
def patient_group() -> Any:
    """For waits that may rightly take hours: a download, a check of files, a preview. A step's wait has minutes."""
    return dist.new_group(timeout=timedelta(days=2))


def from_all_ranks(items: list[str], patient: bool = True) -> list[str]:
    """Every rank's items, once all of them have got here."""
    gathered = [items] * ranks()
    if ranks() > 1:
        dist.all_gather_object(gathered, items, patient_group() if patient else None)
    return [item for share in gathered for item in share]


def sum_over_ranks(tensors: list[Tensor]) -> None:
    """In place, and in one message."""
    if ranks() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))
