"""Where the bundled adapters put an object: where the prompt says, or else in view.

If an object could be anywhere, the noise would choose its place, and every token would have to agree on that choice. A
model this small often draws it twice, or not at all.
"""

from collections.abc import Sequence

from nano.descriptions import SIDES, Named

SPOTS = SIDES | {"front left": -45, "front right": 45}  # their yaws
JITTER = 10  # degrees either way
IN_THE_WAY = 79  # degrees from the front, within which an object keeps another from being added there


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
