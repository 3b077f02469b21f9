"""What the bundled adapters are shown: latents that are encoded once, and worded anew at each draw."""

import random
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from canvas360.depth import depth_to_picture
from canvas360.prompts import NAMES_A_SIDE
from canvas360.sphere import pixel_centres
from flux_dit import pack
from model import Canvas360
from nano.bulk import encode_rows
from nano.descriptions import SIDES, Description, Named, Request, full_description, some_description
from nano.placing import SPOTS, contrasting, placed, posed, spot_to_add
from nano.render import render_panorama
from nano.scenes import SEEDS_A_PLACE, varied_scene
from nano.tasks import EDITS, Task, make_task, render_task, task_request, word_request
from nano.wording import word_description
from nano.world import Scene

VALIDATING = 50  # one row in so many
FIRST_TASK = 100_000  # its seed
SIDE_SHARES = {"left": 3, "right": 3, "front": 1, "behind": 1}
RENDERED_SHARES = {"add": 16, "remove": 10, "replace": 12, "style": 13, "inpaint": 36, "outpaint": 13}
WHOLE_SHARES = {"add": 5, "remove": 5, "replace": 5, "style": 20, "inpaint": 49, "outpaint": 16}
BAND_SHARES = {"add": 23, "remove": 22, "replace": 23, "inpaint": 32}
LATENT_COLUMN = 360 / 32  # degrees


class Lesson(NamedTuple):
    tokens: Tensor  # [2, H, W, D]: RGB and depth, or the target and the context
    weights: Tensor  # [H, W], of each token in the loss
    asked: Request
    caption: str


def near(yaws: list[float], tokens: Tensor) -> Tensor:
    """[H, W]: the columns that objects at `yaws` cover."""
    height, width = tokens.shape[1:3]
    apart = (180 * pixel_centres(width)[:, None] - torch.tensor(yaws) + 180) % 360 - 180  # [W, objects]
    return (apart.abs() < 34).any(1).expand(height, width)


def one_of(shares: dict[str, int], rng: random.Random) -> str:
    return rng.choices(list(shares), list(shares.values()))[0]


def draw_row(rows: range | list[int], rng: random.Random, validating: bool) -> int:
    """With only a few rows, all both train and validate."""
    while True:
        row = rng.choice(rows)
        if (row % VALIDATING == 0) == validating or len(rows) < 10 * VALIDATING:
            return row


def some_things(scene: Scene, rng: random.Random) -> tuple[Named, ...]:
    """The scene's things as a prompt might ask for them, with sides that are drawn here."""
    sides: list[str | None] = []
    names_sides = rng.random() < 0.4
    for _ in scene.things:
        side = one_of(SIDE_SHARES, rng)
        sides.append(side if names_sides and side not in sides else None)
    coloured = rng.random() < 0.96
    pairs = zip(scene.things, sides, strict=True)
    return tuple(Named(thing.shape, thing.colour if coloured else None, side) for thing, side in pairs)


def placed_scene(row: int) -> tuple[Scene, tuple[Named, ...]]:
    """A scene whose things stand where `placing.py` puts them, and what the prompt says of those."""
    rng = random.Random(f"placed {row}")
    scene = varied_scene(row * SEEDS_A_PLACE)
    named = some_things(scene, rng)
    spots = zip(scene.things, placed(named), strict=True)
    return replace(scene, things=tuple(posed(thing, scene, SPOTS[str(spot.side)]) for thing, spot in spots)), named


class Panoramas:
    """Stage 1's lessons."""

    def __init__(self, model: Canvas360, rows: int, cache: Path) -> None:
        self.layout = model.layout
        self.scenes = [placed_scene(row) for row in range(rows)]
        self.latents = encode_rows(model, self.pictures, rows, cache)

    def pictures(self, row: int) -> Tensor:
        scene, _ = self.scenes[row]
        rgb, metres = render_panorama(scene, self.layout.height)
        return torch.stack([rgb, depth_to_picture(metres, scene.kind, self.layout.depth_gamma)])

    def words(self, scene: Scene, named: tuple[Named, ...], rng: random.Random) -> tuple[Request, str]:
        said = some_description(scene, rng)._replace(things=named)
        full = full_description(scene)
        may_omit = contrasting(scene.things)
        walls = None if full.walls in may_omit and rng.random() < 0.35 else full.walls
        floor = None if full.floor in may_omit and rng.random() < 0.6 else full.floor
        said = said._replace(walls=walls, floor=floor) if said.place else said
        return Request(said._replace(things=placed(named))), word_description(said, rng)

    def draw_words(self, rng: random.Random) -> tuple[Request, str]:
        scene = varied_scene(rng.randrange(FIRST_TASK))
        return self.words(scene, some_things(scene, rng), rng)

    def draw(self, rng: random.Random, validating: bool, band: bool) -> Lesson:
        row = draw_row(range(len(self.scenes)), rng, validating)
        scene, named = self.scenes[row]
        tokens = pack(self.latents[row].float())
        weights = torch.where(near([scene.yaw_of(thing) for thing in scene.things], tokens), 1, 0.5)
        return Lesson(tokens, weights, *self.words(scene, named, rng))


def posed_task(seed: int) -> Task:
    """An object that is added stands at a whole latent column, so that its latents can be turned to any spot."""
    task = make_task(seed, RENDERED_SHARES)
    if task.name != "add":
        return task
    *others, new = task.after.things
    yaw = LATENT_COLUMN * round(task.after.yaw_of(new) / LATENT_COLUMN)
    return task._replace(after=replace(task.after, things=(*others, posed(new, task.after, yaw))))


def turn_for_adding(task: Task, side: str | None, rng: random.Random) -> float:
    """The degrees to turn an addition by, so that its new object stands where `placing.py` puts it."""
    *others, new = (task.after.yaw_of(thing) for thing in task.after.things)
    turns = {spot: yaw - new for spot, yaw in SIDES.items()}
    if side:
        return turns[side]
    behind = spot_to_add([yaw + turns["behind"] for yaw in others]) == "behind"
    return turns["behind" if behind and rng.random() < 0.55 else "front"]


def what_matters(task: Task, turn: float, tokens: Tensor) -> Tensor:
    """[H, W]: for an edit, wherever it might have changed something. Otherwise, what did change."""
    if task.name not in EDITS:
        target, context = tokens
        return (target - context).square().mean(-1) > 0.1
    yaws = [task.after.yaw_of(thing) + turn for thing in (*task.before.things, *task.after.things)]
    return near([*yaws, SIDES["front"], SIDES["behind"]] if task.name == "add" else yaws, tokens)


class Pairs:
    """Stage 2's lessons."""

    def __init__(self, model: Canvas360, rows: int, cache: Path) -> None:
        self.height = model.layout.height
        self.tasks = [posed_task(FIRST_TASK + row) for row in range(rows)]
        self.rows: dict[str, list[int]] = {}  # of each task
        for row, task in enumerate(self.tasks):
            if len(task.after.things) < len(task.before.things) + 2:
                self.rows.setdefault(task.name, []).append(row)
        self.latents = encode_rows(model, self.pictures, rows, cache)

    def pictures(self, row: int) -> Tensor:
        return render_task(self.tasks[row], FIRST_TASK + row, self.height)

    def rows_of_a_task(self, shares: dict[str, int], rng: random.Random) -> list[int]:
        return self.rows[one_of({name: share for name, share in shares.items() if name in self.rows}, rng)]

    def words(self, task: Task, rng: random.Random) -> tuple[Request, str]:
        asked = task_request(task, rng)
        if task.name == "add":  # it is turned to suit any side
            new = asked.said.things[0]._replace(side=one_of(SIDE_SHARES, rng) if rng.random() < 0.25 else None)
            asked = asked._replace(said=Description(None, (new,)))
        return asked, word_request(asked, rng)

    def draw_words(self, rng: random.Random) -> tuple[Request, str]:
        rows = self.rows_of_a_task(BAND_SHARES if rng.random() < 0.8 else WHOLE_SHARES, rng)
        return self.words(self.tasks[rng.choice(rows)], rng)

    def draw(self, rng: random.Random, validating: bool, band: bool) -> Lesson:
        row = draw_row(self.rows_of_a_task(BAND_SHARES if band else WHOLE_SHARES, rng), rng, validating)
        task = self.tasks[row]
        asked, caption = self.words(task, rng)
        if task.name == "add":
            turn = turn_for_adding(task, asked.said.things[0].side, rng)
        else:
            turn = 0 if NAMES_A_SIDE.search(caption) else rng.uniform(0, 360)
        tokens = pack(self.latents[row].float().roll(round(turn / LATENT_COLUMN), -1))
        return Lesson(tokens, torch.where(what_matters(task, turn, tokens), 1, 0.2), asked, caption)
