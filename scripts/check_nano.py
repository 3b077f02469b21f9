"""Measures nano's stage 1 on scenes and wordings that it never saw: does it draw exactly what it is told?

python -m scripts.check_nano
python -m scripts.check_nano --only judge vae --photos DIR      the judge's own errors, and the VAE's
python -m scripts.check_nano --only solvers                     Euler's method against DPM-Solver++
"""

import argparse
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from canvas360.depth import CLIP_METRES, depth_to_picture, picture_to_depth
from canvas360.errors import short_errors
from canvas360.export import CLIPPED
from canvas360.images import FORMATS, read_panorama, to_image, to_tensor
from canvas360.metrics.psnr import psnr
from canvas360.metrics.seam import seam_ratio
from canvas360.sphere import panorama_rays
from flow import solve
from model import Canvas360
from nano.counting import Reading, grown, read_picture, stands_out
from nano.descriptions import Description, Named, agrees, full_description, same_place, side_at, some_description
from nano.judge import HEIGHT
from nano.lessons import placed_scene
from nano.render import render_panorama
from nano.scenes import changed_thing, with_new_thing
from nano.unseen import countable_scenes
from nano.wording import HELD_OUT, word_description
from nano.world import SHAPES, Scene, describe
from scripts.checking import Figures, batches, check_parser, in_threads, load_checked, means, report

EYE = 1.375  # metres: the middle of the world's range
KINDS = {
    "one-indoors": (1, "indoor"),
    "one-outdoors": (1, "outdoor"),
    "two-indoors": (2, "indoor"),
    "two-outdoors": (2, "outdoor"),
}


class Case(NamedTuple):
    scene: Scene
    said: Description
    prompt: str
    seed: int


def make_case(scene: Scene, seed: int, sides: bool = False) -> Case:
    """The prompt names the place, and every object with its colour. It may leave out the place's colours or time."""
    rng = random.Random(seed)
    things = tuple(
        Named(thing.shape, thing.colour, left_or_right(scene.yaw_of(thing)) if sides else None)
        for thing in scene.things
    )
    said = some_description(scene, rng)._replace(place=full_description(scene).place, things=things)
    return Case(scene, said, word_description(said, rng, HELD_OUT), seed)


def in_plain_words(case: Case) -> Case:
    return case._replace(said=full_description(case.scene), prompt=describe(case.scene))


def left_or_right(yaw: float) -> str | None:
    side = side_at(yaw, within=33)
    return side if side in ("left", "right") else None


def make_cases(name: str, how_many: int, first_seed: int) -> list[Case]:
    """`name` is one of `KINDS`, or "mixed" or "sides", which have all four in like shares."""
    if name in KINDS:
        return list(islice(map(make_case, countable_scenes(*KINDS[name], first_seed), count(first_seed)), how_many))
    streams = [countable_scenes(*kind, first_seed + 50_000 * i) for i, kind in enumerate(KINDS.values())]
    if name == "sides":
        streams = [(s for s in each if any(left_or_right(s.yaw_of(thing)) for thing in s.things)) for each in streams]
    return [make_case(next(streams[i % 4]), first_seed + i, sides=name == "sides") for i in range(how_many)]


def obeys_sides(said: Description, reading: Reading) -> bool:
    """Each object that is given a side is there, and has no extra copy elsewhere."""

    def copies(thing: Named, among: Sequence[Named]) -> int:
        return sum(other[:2] == thing[:2] for other in among)

    return all(
        any(agrees(thing, seen) for seen in reading.seen.things)
        and copies(thing, reading.seen.things) <= copies(thing, said.things)
        for thing in said.things
        if thing.side
    )


def judge_ground(metres: Tensor, masks: list[Tensor]) -> Figures:
    """Of a landscape's depth [H, W]. The ground is all that lies 10° or more below the horizon, away from objects."""
    up = panorama_rays(HEIGHT)[1]
    ground = up < -math.sin(math.radians(10))
    for mask in masks:
        ground &= ~grown(mask, 4)
    below = float(metres[-4:].median().clamp(min=1e-3))
    off_level = (-(metres * up)[ground] / below - 1).abs()
    return {
        "ground below within 25% of the eye's height": abs(below / EYE - 1) <= 0.25,
        "metres to the ground below": below,
        "flat: 95% of the ground within 25% of that level": float(off_level.quantile(0.95)) <= 0.25,
        "median distance from that level, metres": float(off_level.median()) * below,
        "share of the sky in the point cloud": float(
            (metres[up > 0.5] < CLIPPED * CLIP_METRES["outdoor"]).float().mean()
        ),
    }


def judge_case(case: Case, pictures: Tensor, gamma: float) -> Figures:
    """`pictures` [2, 3, H, W] are RGB and depth."""
    reading = read_picture(pictures[0])
    depth = picture_to_depth(pictures[1], gamma)
    figures: Figures = {
        "exactly right": reading.is_exactly(case.said),
        f"exactly right, {len(case.said.things)} {case.scene.kind}": reading.is_exactly(case.said),
        "right place": same_place(case.said, reading.seen),
        "too many objects": len(reading.masks) > len(case.said.things),
        "too few": len(reading.masks) < len(case.said.things),
        "a stray patch": reading.stray,
    }
    for name, shown in {"objects in depth": depth, "in depth turned 45°": depth.roll(HEIGHT // 4, 1)}.items():
        figures[name] = bool(reading.masks) and all(stands_out(shown, mask) for mask in reading.masks)
    if any(thing.side for thing in case.said.things):
        figures["obeys the side"] = obeys_sides(case.said, reading)
    if case.scene.kind == "outdoor":
        figures |= judge_ground(depth * CLIP_METRES["outdoor"], reading.masks)
    return figures


def judge(cases: Sequence[Case], pictures: Tensor, gamma: float) -> Figures:
    """Means over pictures [N, 2, 3, H, W], and their seam ratios."""
    seams = {"seam": seam_ratio(pictures[:, 0]), "seam of depth": seam_ratio(pictures[:, 1])}
    return means(in_threads(partial(judge_case, gamma=gamma), cases, pictures)) | seams


def draw(model: Canvas360, cases: Sequence[Case], **options: Any) -> Tensor:
    prompts = [case.prompt for case in cases]
    seeds = [case.seed for case in cases]
    parts = batches(model, len(cases))
    return torch.cat([model.generate_batch(prompts[part], seeds[part], **options).cpu() for part in parts])


def true_pictures(scene: Scene, gamma: float) -> Tensor:
    rgb, metres = render_panorama(scene, HEIGHT)
    return torch.stack([rgb, depth_to_picture(metres, scene.kind, gamma)])


def wrong_scenes(scene: Scene) -> dict[str, Scene]:
    """The ways in which a model fails, all of which the judge must fail too."""
    rng = random.Random(scene.yaw)
    first, *others = scene.things
    extra = with_new_thing(scene, rng).things[-1]
    other_shape = rng.choice([shape for shape in SHAPES if shape != first.shape])
    return {
        "an extra copy": replace(scene, things=(*scene.things, changed_thing(extra, first.shape, first.colour))),
        "an object missing": replace(scene, things=tuple(others)),
        "another shape": replace(scene, things=(changed_thing(first, other_shape, first.colour), *others)),
        "the wrong side": replace(scene, yaw=scene.yaw + 180),
    }


def check_judge(cases: Sequence[Case], gamma: float) -> dict[str, Figures]:
    """What the judge makes of true scenes, and how often it passes wrong ones."""

    def passes(case: Case) -> Figures:
        wrong = wrong_scenes(case.scene)
        if len(set(case.said.things)) > len({thing[:2] for thing in case.said.things}):
            del wrong["the wrong side"]  # twins that change sides may be right again
        return {name: read_picture(render_panorama(x, HEIGHT)[0]).is_exactly(case.said) for name, x in wrong.items()}

    true = torch.stack([true_pictures(case.scene, gamma) for case in cases])
    placed = torch.stack([render_panorama(placed_scene(case.seed)[0], HEIGHT)[0] for case in cases])
    return {
        "true scenes": judge(cases, true, gamma),
        "true scenes, placed as nano places objects": {"seam": seam_ratio(placed)},
        "wrong scenes passed": means(in_threads(passes, cases)),
    }


def round_trip(model: Canvas360, pictures: Sequence[Tensor]) -> Figures:
    """Mean PSNR in dB, of the VAE and of bicubic resizing to a quarter and back."""

    def figures(x: Tensor) -> Figures:
        image = to_image(x)
        small = image.resize((image.width // 4, image.height // 4), Image.Resampling.BICUBIC)
        resized = small.resize(image.size, Image.Resampling.BICUBIC)
        decoded = to_image(model.decode(model.encode(x[None]))[0].cpu())
        return {"VAE": psnr(to_tensor(decoded), x), "bicubic 4x": psnr(to_tensor(resized), x)}

    return means([figures(x) for x in pictures])


def run_check(name: str, model: Canvas360, args: argparse.Namespace) -> None:
    gamma = model.layout.depth_gamma
    cases = make_cases(
        {"judge": "sides", "vae": "mixed", "solvers": "mixed"}.get(name, name), args.count, args.first_seed
    )
    if args.plain_words and name not in ("sides", "judge"):
        cases = [in_plain_words(case) for case in cases]
    if name == "judge":
        for part, figures in check_judge(cases, gamma).items():
            report(part, figures)
    elif name == "vae":
        report("PSNR on the world", round_trip(model, [render_panorama(case.scene, HEIGHT)[0] for case in cases]))
        paths = sorted(path for path in args.photos.iterdir() if path.suffix.lower() in FORMATS) if args.photos else []
        for height in (HEIGHT, 4 * HEIGHT) if paths else ():
            report(f"PSNR on photos, {height} high", round_trip(model, [read_panorama(path, height) for path in paths]))
    elif name == "solvers":
        for order, steps in ((2, 16), (1, 28)):
            for turn in (True, False) if model.layout.turns else (False,):
                pictures = draw(model, cases, steps=steps, turn=turn, solver=partial(solve, order=order))
                report(f"order {order}, {steps} steps, turn={turn}", judge(cases, pictures, gamma))
    else:
        pictures = draw(model, cases)
        cells = [(case.prompt, x) for case, (x, _) in zip(cases, pictures, strict=True)]
        report(
            name,
            judge(cases, pictures, gamma),
            [*cells[:48], *(("its depth", x) for _, x in pictures[:12])],
            args.sheets,
        )


@short_errors()
def main(argv: list[str] | None = None) -> None:
    drawing = [*KINDS, "sides"]
    parser = check_parser(__doc__, [*drawing, "mixed", "judge", "vae", "solvers"], drawing)
    parser.add_argument("--plain-words", action="store_true", help="use the base's one wording, not the held-out ones")
    args = parser.parse_args(argv)
    model = load_checked(args, stage=1)
    for name in args.only:
        run_check(name, model, args)


if __name__ == "__main__":
    main()
