"""What the bundled adapters draw where a prompt is silent: objects in view, in colours that stand out.

If an object could be anywhere, the noise would choose its place and size, and every token would have to agree on that
choice. A model this small often draws it twice, or out of shape.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nano.descriptions import SIDES, Named
from nano.world import COLOURS, SHAPES, Scene, SceneObject

SPOTS = SIDES | {"front left": -45, "front right": 45}  # their yaws
DISTANCE = 1.45  # metres
IN_THE_WAY = 73  # degrees from the front, within which an object keeps another from being added there


def posed(thing: SceneObject, scene: Scene, yaw: float) -> SceneObject:
    """At `yaw` in the scene's panorama, at its usual size, and with an edge towards the camera."""
    bearing = math.radians(scene.yaw + yaw)
    radius, height = SHAPES[thing.shape]
    x, z = DISTANCE * math.sin(bearing), DISTANCE * math.cos(bearing)
    return replace(thing, x=x, z=z, radius=radius, height=height, yaw=scene.yaw + yaw + 35)


def contrasting(things: Sequence[SceneObject]) -> list[str]:
    """The colours that a wall or floor may have if the prompt gives it none: the three least like the objects'."""

    def distance(colour: str) -> float:
        return min(math.dist(COLOURS[colour], COLOURS[thing.colour]) for thing in things)

    return sorted(COLOURS, key=distance)[-3:] if things else list(COLOURS)


def placed(things: Sequence[Named]) -> tuple[Named, ...]:
    """One or two things, each with a key of `SPOTS` as its side. Two that name none stand in alphabetical order."""
    taken = [thing.side for thing in things if thing.side]
    if len(things) == 2 and not taken:
        first = min((0, 1), key=lambda i: (things[i].colour or "", things[i].shape))
        return tuple(x._replace(side="front left" if i == first else "front right") for i, x in enumerate(things))
    free = "right" if "front" in taken else "front"
    return tuple(thing._replace(side=thing.side or free) for thing in things)


def spot_to_add(yaws: Sequence[float]) -> str:
    """For an edit that names no side, in a picture with objects at `yaws`."""
    return "behind" if any(abs((yaw + 180) % 360 - 180) < IN_THE_WAY for yaw in yaws) else "front"
