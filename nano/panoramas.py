"""The world as stage-1 data."""

import random
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from canvas360.depth import depth_to_picture
from data import Latents
from nano.descriptions import some_description
from nano.render import stand_things
from nano.scenes import render_empty, varied_scene
from nano.wording import word_description

cached_scene = cache(varied_scene)


class WorldPanoramas:
    """Row n is the scene of seed n, worded anew at each draw. Negative rows validate."""

    def __init__(self, scenes: int, height: int, depth: bool, gamma: float = 1.0) -> None:
        self.scenes = scenes
        self.height = height
        self.depth = depth
        self.gamma = gamma
        self.latents: Latents | None = {}

    def __len__(self) -> int:
        return self.scenes

    def identity(self) -> str:
        return f"the world, {self.scenes} scenes"

    def caption(self, row: int, seed: int) -> str:
        rng = random.Random(seed)
        return word_description(some_description(cached_scene(row), rng), rng)

    def pictures(self, row: int, seed: int) -> Tensor:
        scene = cached_scene(row)
        rgb, metres = stand_things(scene, *render_empty(replace(scene, things=()), self.height))
        return torch.stack([rgb, depth_to_picture(metres, scene.kind, self.gamma)] if self.depth else [rgb])
