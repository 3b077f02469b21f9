"""Draws a run's samples with `Canvas360.generate_batch`, under one of the samplers that the ablations compare."""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from model import Canvas360
from padding import add_ghosts
from scripts.ablation.plan import Sampler


def draw(
    model: Canvas360, sampler: Sampler, captions: list[str], seeds: list[int], steps: int, contexts: Tensor | None
) -> Tensor:
    """Pictures [N, M, 3, H, W], on the model's device."""
    layout = replace(model.layout, padding=sampler.padding or model.layout.padding)
    trained_velocity = model.velocity

    def without_ghosts(*inputs: Any) -> Tensor:
        """Each ghost is given its twin's velocity, so that averaging the two leaves the twin's."""
        return add_ghosts(trained_velocity(*inputs)[..., 1:-1, :], layout.padding)

    velocity = trained_velocity if sampler.average_ghosts else without_ghosts
    batch_size = 16 if model.device.type == "cpu" else 256
    pictures = []
    with patch.multiple(model, layout=layout, velocity=velocity):
        for first in range(0, len(captions), batch_size):
            batch = slice(first, first + batch_size)
            pictures.append(
                model.generate_batch(
                    captions[batch],
                    seeds[batch],
                    steps,
                    wrap_vae=sampler.wrap_vae,
                    turn=sampler.turn,
                    contexts=None if contexts is None else contexts[batch],
                )
            )
    return torch.cat(pictures)
