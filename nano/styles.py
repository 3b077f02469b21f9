"""The world's styles: filters on a panorama [3, H, W] in -1..1, which wrap at the seam."""

from collections.abc import Callable

import torch
from torch import Tensor

from nano.render import vector
from nano.world import RGB


def paint(colour: RGB) -> Tensor:
    return vector(colour)[..., None]


def grey(colour: Tensor) -> Tensor:
    return (colour * paint((0.3, 0.59, 0.11))).sum(0, keepdim=True)


def lines(colour: Tensor) -> Tensor:
    """[1, H, W] in 0..1, where the colour changes."""
    rows = torch.cat([colour[:, :1], colour, colour[:, -1:]], 1)
    change = (colour.roll(1, 2) - colour.roll(-1, 2)) ** 2 + (rows[:, 2:] - rows[:, :-2]) ** 2
    return (4 * change.sum(0, keepdim=True).sqrt() - 0.15).clamp(0, 1)


STYLES: dict[str, Callable[[Tensor], Tensor]] = {  # on colours in 0..1
    "sketch": lambda c: paint((0.98, 0.97, 0.94)) * (0.8 + 0.2 * grey(c)) * (1 - 0.75 * lines(c)),
    "sepia": lambda c: paint((0.13, 0.06, 0.02)).lerp(paint((1.0, 0.87, 0.66)), grey(c)),
    "neon": lambda c: (0.16 * c + paint((0.02, 0.0, 0.08))).lerp(paint((0.25, 1.0, 0.95)), lines(c)),
    "pastel": lambda c: 0.52 + 0.5 * c,
    "cartoon": lambda c: (1.1 * grey(c).lerp(c, 1.5)).clamp(0, 1) * (1 - 0.9 * lines(c)),
}


def restyle(picture: Tensor, style: str) -> Tensor:
    return STYLES[style](picture / 2 + 0.5).clamp(0, 1) * 2 - 1
