"""What a prompt says of a scene, apart from its wording. The judge reads a picture into the same form."""

import random
from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

from nano.world import Room, Scene, SceneObject

SIDES = {"front": 0, "right": 90, "behind": 180, "left": -90}  # their yaws


class Named(NamedTuple):
    """An object. Here and below, None is left unsaid."""

    shape: str
    colour: str | None = None
    side: str | None = None


class Description(NamedTuple):
    place: str | None  # "room", or a landscape's ground
    things: tuple[Named, ...] = ()  # all that there are
    walls: str | None = None
    floor: str | None = None
    time: str | None = None


class Request(NamedTuple):
    """What a prompt of either stage asks for."""

    said: Description  # what to draw
    task: str | None = None
    old: tuple[Named, ...] = ()  # what an edit takes away
    style: str | None = None


def side_at(yaw: float, within: float = 45) -> str | None:
    return next((side for side, centre in SIDES.items() if abs((yaw - centre + 180) % 360 - 180) <= within), None)


def name_things(scene: Scene, things: Sequence[SceneObject], rng: random.Random, sides: float) -> tuple[Named, ...]:
    """`sides` is the chance of saying where they are, if they are clearly on a side."""
    placed = rng.random() < sides
    coloured = rng.random() < 0.94
    return tuple(
        Named(
            thing.shape,
            thing.colour if coloured else None,
            side_at(scene.yaw_of(thing), within=33) if placed and rng.random() < 0.85 else None,
        )
        for thing in things
    )


def full_description(scene: Scene) -> Description:
    things = tuple(Named(thing.shape, thing.colour) for thing in scene.things)
    if isinstance(scene.place, Room):
        return Description("room", things, walls=scene.place.walls, floor=scene.place.floor)
    return Description(scene.place.ground, things, time=scene.place.time)


def some_description(scene: Scene, rng: random.Random, sides: float = 0.3) -> Description:
    """As people give it. It never omits an object: a model that saw unnamed ones would draw them."""
    full = full_description(scene)
    things = name_things(scene, scene.things, rng, sides)
    if things and rng.random() < 0.03:
        return Description(None, things)
    return Description(
        full.place,
        things,
        walls=full.walls if rng.random() < 0.88 else None,
        floor=full.floor if rng.random() < 0.7 else None,
        time=full.time if rng.random() < 0.8 else None,
    )


def agrees(said: Sequence[object], seen: Sequence[object]) -> bool:
    return all(word is None or word == fact for word, fact in zip(said, seen, strict=True))


def same_things(said: Sequence[Named], seen: Sequence[Named]) -> bool:
    """Each named object is there, and there is no other."""
    return len(said) == len(seen) and any(all(map(agrees, said, order)) for order in permutations(seen))


def same_place(said: Description, seen: Description) -> bool:
    return agrees(said._replace(things=()), seen._replace(things=()))
