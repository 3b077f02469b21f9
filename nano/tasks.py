"""The world as stage-2 data. What the paper needs large teachers for, the ray tracer gives exactly.

Every task is also set on textured and dark pictures, or the model would take a photograph for fog and black for a hole.
"""

import random
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from canvas360.masks import box, cut_out, inpainting_mask, outpainting_mask
from canvas360.prompts import instruction
from data import Latents
from nano.backdrops import continued, darkened, textured
from nano.descriptions import Description, Named, Request, name_things, some_description
from nano.render import silhouette, stand_things
from nano.scenes import changed_thing, new_colour, render_empty, varied_scene, with_new_thing
from nano.styles import STYLES, restyle
from nano.wording import synonym, word_description, word_edit
from nano.world import SHAPES, Room, Scene, SceneObject

# In percent. The paper's data set has its four tasks in like shares, but edits are the slowest to learn.
MIX = {"add": 26, "remove": 12, "replace": 14, "style": 14, "inpaint": 19, "outpaint": 15}
EDITS = ("add", "remove", "replace")
TEXTURED = 0.42
DARK = 0.2
SEEDS_A_TEXTURE = 32  # they share one, as it is slow to make
STUDIO = Room("white", "white", (-3.0, 0.0, -3.0), (3.0, 3.7, 3.0), 0.0, 0.0)  # its lamp lights things on textures
SURFACES = ("the floor", "the wall", "the ceiling", "the sky", "the ground", "grass", "wooden floor", "the background")
STRANGERS = ("chair", "table", "lamp", "car", "tree", "people", "sofa", "tripod")  # never there, so nothing changes


class Task(NamedTuple):
    """Eq. 7, before it is rendered and worded."""

    name: str  # a key of `MIX`
    before: Scene
    after: Scene
    style: str = ""
    told: bool = True  # whether the words say what a hole hides
    hidden: SceneObject | None = None  # what the hole is drawn round, if anything


def replacement(scene: Scene, rng: random.Random) -> Scene:
    """Its last thing, with a new shape, a new colour or both."""
    *others, old = scene.things
    new = old
    while new.name == old.name:
        colour = old.colour if rng.random() < 0.15 else new_colour(scene, rng)
        new = changed_thing(old, rng.choice(list(SHAPES)), colour)
    return replace(scene, things=(*others, new))


def make_task(seed: int, mix: dict[str, int] = MIX) -> Task:
    rng = random.Random(f"task {seed}")
    name = rng.choices(list(mix), list(mix.values()))[0]
    if name == "add":
        before = varied_scene(seed, rng.choices([0, 1, 2], [5, 4, 1])[0])
        after = with_new_thing(before, rng)
        return Task(name, before, with_new_thing(after, rng) if not before.things and rng.random() < 0.15 else after)
    if name in ("remove", "replace"):
        before = varied_scene(seed, rng.choices([1, 2, 3], [4, 5, 1])[0])
        if name == "replace":
            return Task(name, before, replacement(before, rng))
        others = tuple(thing for thing in before.things if thing.name != before.things[-1].name)
        return Task(name, before, replace(before, things=others) if rng.random() < 0.95 else before)

    scene = varied_scene(seed, rng.choices([0, 1, 2], [3, 4, 3])[0])
    if name == "style":
        return Task(name, scene, scene, style=rng.choice(list(STYLES)))
    hidden = scene.things[0] if name == "inpaint" and scene.things and rng.random() < 0.5 else None
    return Task(name, scene, scene, told=rng.random() < 0.55, hidden=hidden)


def edit_request(task: Task, rng: random.Random) -> Request:
    going = [thing for thing in task.before.things if thing not in task.after.things]
    coming = [thing for thing in task.after.things if thing not in task.before.things]
    old = [Named(thing.shape, thing.colour) for thing in going]
    if not (going or coming):
        old = [Named(rng.choice(STRANGERS))]
    elif len(old) == 1:  # a side may tell it from the others; or its shape may be enough
        alike = [thing for thing in task.before.things if thing.shape == old[0].shape]
        if len(alike) == 1 and rng.random() < 0.3:
            old = [Named(old[0].shape)]
        elif rng.random() < (0.1 if len(alike) == 1 else 0.5):
            old = [name_things(task.before, going, rng, sides=1)[0]._replace(colour=old[0].colour)]
    if task.name == "replace":
        new: tuple[Named, ...] = (Named(coming[0].shape, coming[0].colour),)
    else:
        new = name_things(task.after, coming, rng, sides=0.25)
    return Request(Description(None, new), "edit", tuple(old))


def task_request(task: Task, rng: random.Random) -> Request:
    if task.name == "style":
        return Request(Description(None), "style", style=task.style)
    if task.name in EDITS:
        return edit_request(task, rng)
    said = some_description(task.after, rng, sides=0.1)
    if task.told and task.hidden:
        said = Description(None, (Named(task.hidden.shape, task.hidden.colour),))
    elif not task.told:  # the model must take the colours from the picture
        said = Description(said.place if rng.random() < (2 / 3 if task.name == "outpaint" else 1 / 3) else None)
    return Request(said, task.name)


def word_request(asked: Request, rng: random.Random) -> str:
    assert asked.task
    if asked.style:
        words = synonym(asked.style, rng)
    elif asked.task == "edit":
        words = word_edit(asked.old, asked.said.things, rng)
    else:
        words = word_description(asked.said, rng)
    if asked.task == "inpaint" and not words and rng.random() < 0.5:
        words = rng.choice(SURFACES)
    return instruction(asked.task, words)


def make_hole(task: Task, height: int, rng: random.Random) -> Tensor:
    if task.name == "outpaint":
        return outpainting_mask(height, rng)
    if task.hidden is None:
        return inpainting_mask(height, rng, local=rng.random() < 0.5)
    top = rng.uniform(0, 25) + {"cone": 15, "pillar": 30}.get(task.hidden.shape, -8)
    bottom = rng.uniform(-80, -52)
    yaw = task.before.yaw_of(task.hidden) + rng.gauss(0, 8)
    return box(height, yaw, (top + bottom) / 2, rng.uniform(55, 110), top - bottom)


def render_task(task: Task, seed: int, height: int) -> Tensor:
    """The target and the context, [2, 3, H, W]."""
    rng = random.Random(f"picture {seed}")
    before, after = task.before, task.after
    backdrop, metres = render_empty(replace(before, things=()), height)
    has_texture = rng.random() < TEXTURED
    if has_texture:
        backdrop = textured(backdrop, seed // SEEDS_A_TEXTURE, rng)
        before, after = replace(before, place=STUDIO), replace(after, place=STUDIO)
    if rng.random() < (DARK if has_texture else DARK / 3):
        backdrop = darkened(backdrop, rng)

    if task.name not in ("inpaint", "outpaint"):
        if rng.random() < 0.08:  # black that is no hole
            backdrop = cut_out(backdrop, inpainting_mask(height, rng, local=True))
        context = stand_things(before, backdrop, metres)[0]
        target = restyle(context, task.style) if task.style else stand_things(after, backdrop, metres)[0]
        return torch.stack([target, context])

    hole = make_hole(task, height, rng)
    if not task.told:  # people then want a hidden thing gone, not another in its place. A half-hidden one stays
        seen = [thing for thing in after.things if hole[silhouette(after, thing, height)].float().mean() < 0.9]
        after = replace(after, things=tuple(seen))
    target = stand_things(after, continued(backdrop, hole) if has_texture else backdrop, metres)[0]
    context = target if after == before else stand_things(before, backdrop, metres)[0]
    return torch.stack([target, cut_out(context, hole)])


cached_task = cache(make_task)


class WorldPairs:
    """Row n is the task of seed n, worded anew at each draw. Negative rows validate."""

    def __init__(self, scenes: int, height: int) -> None:
        self.scenes = scenes
        self.height = height
        self.latents: Latents | None = {}

    def __len__(self) -> int:
        return self.scenes

    def identity(self) -> str:
        return f"the world, {self.scenes} pairs"

    def caption(self, row: int, seed: int) -> str:
        rng = random.Random(seed)
        return word_request(task_request(cached_task(row), rng), rng)

    def pictures(self, row: int, seed: int) -> Tensor:
        return render_task(cached_task(row), row, self.height)
