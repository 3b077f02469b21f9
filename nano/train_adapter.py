"""Trains a bundled adapter on the paper's losses, with three savings that let a CPU core do it in hours.

`reading.py` teaches the words directly. Most samples are only the band of rows where objects stand. And objects
and holes count for more. None of that is in the paper, or in `pretrain.py` and `finetune.py`.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from canvas360.seeds import generator_for, seed_for
from flow import interpolate, shift_time
from lora import Factors, linear_layers
from losses import stage1_losses
from model import Canvas360
from nano.descriptions import Description, Request
from nano.lessons import Lesson, Pairs, Panoramas
from nano.reading import read_alone, reading_loss
from padding import add_ghosts
from recipe import Recipe
from trainer import Losses

BAND = slice(2, 7)  # of the eight rows of tokens
READING_WEIGHT = 0.03
NO_PROMPT = 0.03  # the share of samples without one, for classifier-free guidance


class Mix(NamedTuple):
    """How many samples of each kind make a step."""

    captions: int  # with no picture
    whole: int
    band: int
    rgb_band: int = 0  # with no depth


class LowRankUpdate(nn.Module):
    """W + B A. At nano's width that is quicker to train through than `LoRA`'s two branches."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.a = nn.Parameter(a.float())
        self.b = nn.Parameter(b.float())

    def forward(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, self.b, self.a)


def add_updates(dit: nn.Module, factors: Factors) -> Factors:
    """Returns the factors that train."""
    layers = linear_layers(dit)
    updates = {name: LowRankUpdate(a, b).to(layers[name].weight.device) for name, (a, b) in factors.items()}
    for name, update in updates.items():
        parametrize.register_parametrization(layers[name], "weight", update)
    return {name: (update.a.data, update.b.data) for name, update in updates.items()}


class BandDiT(nn.Module):
    """Gives a band's tokens the ids that they have in a whole panorama."""

    def __init__(self, dit: nn.Module) -> None:
        super().__init__()
        self.dit = dit

    def forward(self, x: Tensor, ids: Tensor, *others: Tensor) -> Tensor:
        return self.dit(x, ids + ids.new_tensor([0, BAND.start, 0]), *others)


def for_bands(model: Canvas360, images: int) -> Canvas360:
    layout = replace(model.layout, offsets=model.layout.offsets[:images])
    return Canvas360(BandDiT(model.dit), model.vae, model.text, model.schedule, layout, 1)  # type: ignore[arg-type]


def times(count: int, band: bool, recipe: Recipe, generator: torch.Generator) -> Tensor:
    """Spread evenly over their distribution. A band's are those at which things take shape."""
    quantiles = (torch.arange(count) + torch.rand(count, generator=generator)) / count
    if band:
        return (1.7 + 1.3 * torch.special.ndtri(quantiles)).sigmoid()
    return shift_time(quantiles, recipe.t_shift)


def weighted_loss(
    model: Canvas360, lessons: Sequence[Lesson], band: bool, recipe: Recipe, generator: torch.Generator
) -> Tensor:
    """Eq. 6, which for stage 2's one image is Eq. 2."""
    rows = BAND if band else slice(None)
    both = torch.stack([lesson.tokens[:, rows] for lesson in lessons]).to(model.device)  # [B, 2, H, W, D]
    x0, context = both.tensor_split([len(model.layout.offsets)], dim=1)
    x1 = torch.randn(x0.shape, generator=generator).to(model.device)
    t = times(len(lessons), band, recipe, generator).to(model.device)
    text = model.encode_text([lesson.caption for lesson in lessons])
    v = model.velocity(interpolate(x0, x1, t), t, text, recipe.guidance, context)

    weights = torch.stack([lesson.weights[rows] for lesson in lessons]).to(model.device)  # [B, H, W]
    scale = add_ghosts(weights.sqrt()[:, None, :, :, None], model.layout.padding)
    return stage1_losses(scale * v, scale * add_ghosts(x1 - x0, model.layout.padding), recipe.sim_weight)["loss"]


def adapter_losses(model: Canvas360, source: Panoramas | Pairs, mix: Mix, recipe: Recipe) -> Losses:
    """One of the trainer's samples is here a whole `mix`."""
    models = {"whole": model, "band": for_bands(model, 2), "rgb_band": for_bands(model, 1)}
    counts = {kind: count for kind, count in mix._asdict().items() if kind in models and count}

    def draw(rng: random.Random, validating: bool, band: bool) -> Lesson:
        lesson = source.draw(rng, validating, band)
        if rng.random() < NO_PROMPT:
            return lesson._replace(asked=Request(Description(None)), caption="")
        return lesson

    @parametrize.cached()
    def losses(indices: range) -> dict[str, Tensor]:
        rng = random.Random(seed_for(recipe.seed, "lessons", indices[0]))
        generator = generator_for(recipe.seed, "noise", indices[0])
        requests, captions = zip(*(source.draw_words(rng) for _ in range(mix.captions)), strict=True)
        t = times(mix.captions, False, recipe, generator).to(model.device)
        tokens = [read_alone(model.dit, model.encode_text(captions), t)]

        terms = {}
        with model.dit.transformer_blocks[0].register_forward_hook(lambda _, __, out: tokens.append(out[0])):
            for kind, count in counts.items():
                lessons = [draw(rng, indices[0] < 0, kind != "whole") for _ in range(count)]
                terms[f"{kind}_loss"] = weighted_loss(models[kind], lessons, kind != "whole", recipe, generator)
                requests += tuple(lesson.asked for lesson in lessons)
        flow = sum(terms[f"{kind}_loss"] * count / sum(counts.values()) for kind, count in counts.items())
        terms["reading_loss"] = reading_loss(torch.cat(tokens), requests)
        return {"loss": flow + READING_WEIGHT * terms["reading_loss"], **terms}

    return losses
