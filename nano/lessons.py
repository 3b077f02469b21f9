"""What the bundled adapters are shown: latents that are encoded once, and worded anew at each draw."""

import math
import random
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, stack

from canvas360.depth import depth_to_picture
from canvas360.prompts import NAMES_A_SIDE
from model import Canvas360
from nano.bulk import encode_rows
from nano.descriptions import SIDES, Description, Named, Request, some_description
from nano.placing import JITTER, SPOTS, placed, spot_to_add
from nano.render import render_panorama
from nano.scenes import SEEDS_A_PLACE, varied_scene
from nano.tasks import EDITS, Task, make_task, render_task, task_request, word_request
from nano.wording import word_description
from nano.world import Scene, make_thing

VALIDATING = 50  # one row in so many
FIRST_TASK = 100_000  # its seed
SIDE_SHARES = {"left": 3, "right": 3, "front": 1, "behind": 1}


class Lesson(NamedTuple):
    latents: Tensor  # [2, C, h, w]: RGB and depth, or the target and the context
    yaws: list[float]  # of the objects that matter
    asked: Request
    caption: str


def draw_row(rows: range | list[int], rng: random.Random, validating: bool) -> int:
    """With only a few rows, all both train and validate."""
    while True:
        row = rng.choice(rows)
        if (row % VALIDATING == 0) == validating or len(rows) < 10 * VALIDATING:
            return row


def any_side(rng: random.Random) -> str:
    return rng.choices(list(SIDE_SHARES), list(SIDE_SHARES.values()))[0]


def some_things(scene: Scene, rng: random.Random) -> tuple[Named, ...]:
    """The scene's things as a prompt might ask for them, with sides that are drawn here."""
    sides: list[str | None] = []
    names_sides = rng.random() < 0.4
    for _ in scene.things:
        side = any_side(rng)
        sides.append(side if names_sides and side not in sides else None)
    coloured = rng.random() < 0.96
    pairs = zip(scene.things, sides, strict=True)
    return tuple(Named(thing.shape, thing.colour if coloured else None, side) for thing, side in pairs)


def placed_scene(row: int) -> tuple[Scene, tuple[Named, ...]]:
    """A scene whose things stand where `placing.py` puts them, and what the prompt says of those."""
    rng = random.Random(f"placed {row}")
    scene = varied_scene(row * SEEDS_A_PLACE)
    named = some_things(scene, rng)
    things = []
    for thing, spot in zip(scene.things, placed(named), strict=True):
        yaw = SPOTS[str(spot.side)] + rng.uniform(-JITTER, JITTER)
        things.append(make_thing(rng, thing.shape, thing.colour, math.radians(scene.yaw + yaw)))
    return replace(scene, things=tuple(things)), named


class Panoramas:
    """Stage 1's lessons."""

    def __init__(self, model: Canvas360, rows: int, cache: Path) -> None:
        self.layout = model.layout
        self.scenes = [placed_scene(row) for row in range(rows)]
        self.latents = encode_rows(model, self.pictures, rows, cache)

    def pictures(self, row: int) -> Tensor:
        scene, _ = self.scenes[row]
        rgb, metres = render_panorama(scene, self.layout.height)
        return stack([rgb, depth_to_picture(metres, scene.kind, self.layout.depth_gamma)])

    def words(self, scene: Scene, named: tuple[Named, ...], rng: random.Random) -> tuple[Request, str]:
        said = some_description(scene, rng)._replace(things=named)
        return Request(said._replace(things=placed(named))), word_description(said, rng)

    def draw_words(self, rng: random.Random) -> tuple[Request, str]:
        scene = varied_scene(rng.randrange(FIRST_TASK))
        return self.words(scene, some_things(scene, rng), rng)

    def draw(self, rng: random.Random, validating: bool, band: bool) -> Lesson:
        row = draw_row(range(len(self.scenes)), rng, validating)
        scene, named = self.scenes[row]
        yaws = [scene.yaw_of(thing) for thing in scene.things]
        return Lesson(self.latents[row].float(), yaws, *self.words(scene, named, rng))


def turn_for_adding(task: Task, side: str | None, rng: random.Random) -> float:
    """The degrees to turn an addition by, so that its new object stands where `placing.py` puts it."""
    *others, new = (task.after.yaw_of(thing) for thing in task.after.things)
    turns = {spot: yaw - new + rng.uniform(-JITTER, JITTER) / 2 for spot, yaw in SIDES.items()}
    if side:
        return turns[side]
    behind = spot_to_add([yaw + turns["behind"] for yaw in others]) == "behind"
    return turns["behind" if behind and rng.random() < 0.55 else "front"]


class Pairs:
    """Stage 2's lessons."""

    def __init__(self, model: Canvas360, rows: int, cache: Path) -> None:
        self.height = model.layout.height
        self.tasks = [make_task(FIRST_TASK + row) for row in range(rows)]
        usable = [row for row, task in enumerate(self.tasks) if len(task.after.things) < len(task.before.things) + 2]
        self.edits = [row for row in usable if self.tasks[row].name in EDITS]
        self.others = [row for row in usable if self.tasks[row].name not in EDITS]
        self.latents = encode_rows(model, self.pictures, rows, cache)

    def pictures(self, row: int) -> Tensor:
        return render_task(self.tasks[row], FIRST_TASK + row, self.height)

    def words(self, task: Task, rng: random.Random) -> tuple[Request, str]:
        asked = task_request(task, rng)
        if task.name == "add":  # it is turned to suit any side
            new = asked.said.things[0]._replace(side=any_side(rng) if rng.random() < 0.25 else None)
            asked = asked._replace(said=Description(None, (new,)))
        return asked, word_request(asked, rng)

    def draw_words(self, rng: random.Random) -> tuple[Request, str]:
        return self.words(self.tasks[rng.choice(self.edits if rng.random() < 0.7 else self.others)], rng)

    def draw(self, rng: random.Random, validating: bool, band: bool) -> Lesson:
        row = draw_row(self.edits if band or rng.random() < 0.25 else self.others, rng, validating)
        task = self.tasks[row]
        asked, caption = self.words(task, rng)
        if task.name == "add":
            turn = turn_for_adding(task, asked.said.things[0].side, rng)
        else:
            turn = 0 if NAMES_A_SIDE.search(caption) else rng.uniform(0, 360)
        latents = self.latents[row].float()
        things = {*task.before.things, *task.after.things} if task.name in EDITS else ()
        yaws = [task.after.yaw_of(thing) + turn for thing in things]
        return Lesson(latents.roll(round(turn / 360 * latents.shape[-1]), -1), yaws, asked, caption)
