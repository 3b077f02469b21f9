"""The ablations' measures. None needs a download. Pictures are [N, 3, H, W] in -1..1, on any device."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from canvas360.depth import picture_to_depth
from canvas360.metrics.moments import Moments, frechet
from canvas360.metrics.psnr import psnr
from canvas360.metrics.seam import TOKEN, seam_ratio
from canvas360.sphere import pixel_centres
from nano.judge import FIRST_THING_ROW, HEIGHT, NAMES, REACH, name_pixels, silhouettes
from nano.pairs import Pair
from nano.render import render_panorama
from nano.unseen import colours_of
from nano.world import Scene
from scripts.ablation.floor_line import depth_error, floor_error, floor_line, wall_and_floor
from vae import VAE

Figures = dict[str, float]  # a measure's name -> its mean over the samples
DARK = 0.75  # of the true room's brightness
FAINTEST = 1e-3  # a jump of an eighth of a grey level, so that a flat picture has a logarithm


def batches(pictures: Tensor) -> Sequence[Tensor]:
    return pictures.split(4 if pictures.is_cpu else 64)


def colour_names(pictures: Tensor) -> Tensor:
    """[N, H, W]: `name_pixels`, which is given several pictures as one tall one."""
    with pictures.device:
        names = [name_pixels(batch.transpose(0, 1).flatten(1, 2)) for batch in batches(pictures)]
    return torch.cat(names).unflatten(0, (len(pictures), HEIGHT))


def seam_jump(pictures: Tensor) -> Tensor:
    """The geometric mean, over pictures, of the jump across the seam over that at the other token boundaries.

    The seam ratio's arithmetic means are ruled by the few pictures in which a door's edge happens to lie on the seam.
    """
    jumps = (pictures - pictures.roll(1, -1))[..., ::TOKEN].abs().mean((1, 2))  # [N, boundaries], the seam first
    logs = (jumps + FAINTEST).log()
    return (logs[:, 0].mean() - logs[:, 1:].mean()).exp()


def object_overlap(names: Tensor, rooms: Sequence[Scene]) -> Tensor:
    """[N]: intersection over union, of all pixels in the object's colour and the true silhouette that fits them best.

    So a second copy of the object counts against it. The silhouette has the shape that the prompt names, at any yaw.
    """
    objects = [room.things[0] for room in rooms]
    shapes, masks = silhouettes()
    masks = masks[:, FIRST_THING_ROW:].to(names.device)  # [K, rows, 2 REACH]
    colours = torch.tensor([NAMES.index(each.colour) for each in objects], device=names.device)
    found = (names[:, FIRST_THING_ROW:] == colours[:, None, None]).float()  # [N, rows, W]
    intersection = F.conv1d(F.pad(found, (REACH, REACH - 1), "circular"), masks).amax(-1)  # [N, K]
    union = found.sum((1, 2))[:, None] + masks.sum((1, 2)) - intersection
    is_named = torch.tensor([[shape == each.shape for shape in shapes] for each in objects], device=names.device)
    return (intersection / union * is_named).amax(1)


def row_features(latents: Tensor) -> Moments:
    """As FAED pools its auto-encoder's latents [N, C, h, w]: over longitude, and weighted by each row's area."""
    moments = Moments()
    area = (pixel_centres(latents.shape[2]) * math.pi / 2).cos()
    moments.add((latents.mean(3).cpu() * area).flatten(1))
    return moments


@torch.no_grad()
def measure_panoramas(pictures: Tensor, rooms: Sequence[Scene], vae: VAE, true_latents: Tensor) -> Figures:
    """`pictures` [N, M, 3, H, W] are RGB and perhaps depth, of `rooms`. `true_latents` are of other true panoramas."""
    rgb = pictures[:, 0]
    names = colour_names(rgb)
    line = floor_line(names)
    latents = torch.cat([vae.encode(batch) for batch in batches(rgb)])
    true_colours = torch.tensor([[NAMES.index(colour) for colour in colours_of(room)] for room in rooms])
    true_brightness = torch.stack([render_panorama(room, HEIGHT // 8)[0].mean() + 1 for room in rooms])
    figures: dict[str, float | Tensor] = {
        "seam_jump": seam_jump(rgb),
        "seam": seam_ratio(rgb),
        "floor_error": floor_error(line).mean(),
        "overlap": object_overlap(names, rooms).mean(),
        "frechet": frechet(row_features(latents), row_features(true_latents)),
        "colours": (wall_and_floor(names).cpu() == true_colours).all(1).float().mean(),
        "dark": (rgb.mean((1, 2, 3)).cpu() + 1 < DARK * true_brightness).float().mean(),
    }
    if pictures.shape[1] == 2:
        depth = picture_to_depth(pictures[:, 1].transpose(0, 1))
        figures["depth_error"] = depth_error(line, depth).mean()
    return {name: float(value) for name, value in figures.items()}


def measure_completions(pictures: Tensor, pairs: Sequence[Pair], targets: Tensor) -> Figures:
    """Of the model's own pictures: nothing of the context is pasted back."""
    in_hole: dict[str, list[float]] = {"inpaint": [], "outpaint": []}
    for picture, pair, target in zip(pictures.cpu(), pairs, targets, strict=True):
        in_hole[pair.task].append(psnr(picture[:, pair.hole], target[:, pair.hole]))
    inpaint = sum(in_hole["inpaint"]) / len(in_hole["inpaint"])
    outpaint = sum(in_hole["outpaint"]) / len(in_hole["outpaint"])
    return {
        "psnr": (inpaint + outpaint) / 2,
        "inpaint_psnr": inpaint,
        "outpaint_psnr": outpaint,
        "floor_error": float(floor_error(floor_line(colour_names(pictures))).mean()),
        "seam": seam_ratio(pictures),
    }
