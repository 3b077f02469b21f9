"""From rows of a data set to batches of tokens, with their noise and times.

A batch is a function of the seed and its samples' numbers, and of nothing else.
"""

import random
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from depth import depth_to_picture
from flow import shift_time
from flux_dit import pack
from model import Canvas360
from nano.render import render_panorama
from nano.world import describe, make_scene
from recipe import Recipe
from seeds import generator_for, seed_for

# Turning or mirroring the panorama would make such a caption false.
NAMES_A_SIDE = re.compile(r"\b(left|right|ahead|behind|front|centre|center)\b", re.IGNORECASE)


class Panoramas(Protocol):
    """A data set. Rows from 0 train; negative rows validate."""

    def __len__(self) -> int: ...

    def identity(self) -> str:
        """Changes when the data does, so that a run does not resume on other data."""

    def caption(self, row: int, rng: random.Random) -> str: ...

    def pictures(self, row: int) -> Tensor:
        """[M, 3, H, W] in -1..1: the panorama and, if asked for, its depth."""


class World:
    """nano's ray-traced world. A row's number is its scene's seed, so validation scenes are never trained on."""

    def __init__(self, scenes: int, height: int, depth: bool) -> None:
        self.scenes, self.height, self.depth = scenes, height, depth

    def __len__(self) -> int:
        return self.scenes

    def identity(self) -> str:
        return f"the world, {self.scenes} scenes"

    def caption(self, row: int, rng: random.Random) -> str:
        return describe(make_scene(row), rng)

    def pictures(self, row: int) -> Tensor:
        scene = make_scene(row)
        rgb, metres = render_panorama(scene, self.height)
        return torch.stack([rgb, depth_to_picture(metres, scene.kind)] if self.depth else [rgb])


class Batch(NamedTuple):
    x0: Tensor  # clean tokens [B, M, H, W, D]
    x1: Tensor  # noise of that shape, independent for RGB and depth
    t: Tensor  # [B], one for all images of a sample
    captions: Sequence[str]


class Batches:
    def __init__(self, data: Panoramas, model: Canvas360, recipe: Recipe) -> None:
        self.data, self.model, self.recipe = data, model, recipe
        self.latents = cache(self.encode) if recipe.cache_latents else self.encode
        self.order = lru_cache(2)(self.shuffle)

    def shuffle(self, epoch: int) -> Tensor:
        return torch.randperm(len(self.data), generator=generator_for(self.recipe.seed, "order", epoch))

    @torch.no_grad()
    def encode(self, row: int, mirror: bool) -> Tensor:
        pictures = self.data.pictures(row).to(self.model.device)
        return self.model.vae.encode(pictures.flip(-1) if mirror else pictures)

    def sample(self, number: int) -> tuple[Tensor, Tensor, float, str]:
        rng = random.Random(seed_for(self.recipe.seed, "sample", number))
        epoch, place = divmod(number, len(self.data))
        row = int(self.order(epoch)[place]) if number >= 0 else number
        caption = self.data.caption(row, rng)

        mirror, turn = (False, 0.0) if NAMES_A_SIDE.search(caption) else (rng.random() < 0.5, rng.random())
        latents = self.latents(row, mirror)  # [M, C, h, w]
        latents = latents.roll(int(turn * latents.shape[-1]), -1)  # an exact yaw, because the VAE wraps

        noise = self.model.noise(generator_for(self.recipe.seed, "noise", number))
        # The few validation samples spread evenly over t.
        t = rng.random() if number >= 0 else (-number - 0.5) / self.recipe.val_samples
        return pack(latents), noise, t, "" if rng.random() < self.recipe.prompt_dropout else caption

    def __getitem__(self, numbers: range) -> Batch:
        x0, x1, t, captions = zip(*map(self.sample, numbers), strict=True)
        times = shift_time(torch.tensor(t, device=self.model.device), self.recipe.t_shift)
        return Batch(torch.stack(x0), torch.stack(x1), times, captions)
