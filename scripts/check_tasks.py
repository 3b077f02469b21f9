"""Measures nano's tasks on scenes and wordings that it never saw, through the functions that `sample.py` uses.

python -m scripts.check_tasks --photos DIR      stage 2, on the world and on real panoramas
python -m scripts.check_tasks --stage 1         inpainting and outpainting with the stage-1 adapter alone
"""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from canvas360.blend import blur, fill_holes
from canvas360.canvas import Canvas, open_canvas
from canvas360.errors import InputError, short_errors
from canvas360.images import FORMATS, read_panorama, to_image, to_tensor
from canvas360.masks import inpainting_mask, outside_view
from canvas360.metrics.psnr import psnr
from canvas360.metrics.seam import seam_ratio
from canvas360.sheets import Cell
from canvas360.tasks import context_for, draw, paste_back
from model import Canvas360
from nano.counting import BACKGROUND, find_objects, has_patch, read_picture, shade_errors
from nano.descriptions import Named, full_description, side_at
from nano.judge import HEIGHT, room_colours
from nano.pairs import inpaint_pair
from nano.render import render_panorama, render_view
from nano.scenes import SEEDS_A_PLACE, with_new_thing
from nano.styles import STYLES, grey, restyle
from nano.tasks import replacement
from nano.unseen import colours_of, countable_scenes, is_countable, readable_room, telling_camera
from nano.wording import HELD_OUT_EDITS, word_edit
from nano.world import COLOURS, describe, make_scene
from scripts.checking import Figures, batches, check_parser, in_threads, load_checked, means, report


class Case(NamedTuple):
    canvas: Canvas
    prompt: str
    judge: Callable[[Tensor], Figures]  # of the result [3, H, W]


def canvas_of(task: str, picture: Tensor, hole: Tensor | None = None) -> Canvas:
    mask = None if hole is None else Image.fromarray(hole.numpy())
    return open_canvas(task, to_image(picture), HEIGHT, mask=mask)


def fill_case(truth: Tensor, hole: Tensor, prompt: str) -> Case:
    def judge(result: Tensor) -> Figures:
        fills = {"dB in the hole": result, "dB of a smooth fill": fill_holes(truth, ~hole, 300)}
        return {name: psnr(fill[:, hole], truth[:, hole]) for name, fill in fills.items()}

    return Case(canvas_of("inpaint", truth, hole), prompt, judge)


def inpaint(seed: int, described: bool = False) -> Case:
    """The prompt is for the hole or for the whole scene; if `described`, always for the whole scene."""
    scene = make_scene(seed)
    pair = inpaint_pair(scene, random.Random(seed), HEIGHT)
    assert pair.hole is not None
    return fill_case(render_panorama(scene, HEIGHT)[0], pair.hole, describe(scene) if described else pair.words)


def outpaint(seed: int, described: bool = False) -> Case:
    """From a photo that shows some wall and some floor. Only the hidden part is judged."""
    scene = readable_room(seed)
    camera = telling_camera(scene, random.Random(seed))
    photo = render_view(scene, 192, round(192 * camera.width), camera.fov, camera.yaw, camera.pitch)[0]
    canvas = open_canvas("outpaint", to_image(photo), HEIGHT, fov=camera.fov, yaw=camera.yaw, pitch=camera.pitch)

    def judge(result: Tensor) -> Figures:
        return {"walls and floor continued": room_colours(result, outside_view(HEIGHT, camera)) == colours_of(scene)}

    return Case(canvas, describe(scene) if described else "a room", judge)


def style(seed: int) -> Case:
    given = render_panorama(make_scene(seed), HEIGHT)[0]
    wanted = list(STYLES)[seed % len(STYLES)]

    def judge(result: Tensor) -> Figures:
        truths = {name: restyle(given, name) for name in STYLES} | {"unchanged": given}
        nearest = max(truths, key=lambda name: psnr(result, truths[name]))
        return {"nearest to the requested style": nearest == wanted, "dB from it": psnr(result, truths[wanted])}

    return Case(canvas_of("style", given), wanted, judge)


def unchanged_share(canvas: Canvas, result: Tensor) -> float:
    return float((result == to_tensor(canvas.image)).all(0).float().mean())


def edit(seed: int, verb: str) -> Case:
    """It succeeds if the result has the same place and exactly the objects that it should. Indoors and out."""
    rng = random.Random(seed)
    things = rng.choice([0, 1] if verb == "add" else [1, 2])
    for before in countable_scenes(things, first_seed=seed * 20 * SEEDS_A_PLACE):
        if verb == "remove":
            after = replace(before, things=before.things[:-1])
        else:
            after = with_new_thing(before, rng) if verb == "add" else replacement(before, rng)
        if is_countable(after) and len({thing.name for thing in before.things}) == things:
            break
    old = [Named(thing.shape, thing.colour) for thing in before.things if thing not in after.things]
    new = [Named(thing.shape, thing.colour) for thing in after.things if thing not in before.things]
    # What stays or is replaced must keep its place too, which is told by its side unless it lies between two.
    placed = [side_at(after.yaw_of(thing), within=38) for thing in after.things]
    if verb == "add":
        placed[-1] = None
    wanted = full_description(after)
    wanted = wanted._replace(things=tuple(x._replace(side=side) for x, side in zip(wanted.things, placed, strict=True)))
    canvas = canvas_of("edit", render_panorama(before, HEIGHT)[0])

    def judge(result: Tensor) -> Figures:
        return {"done": read_picture(result).is_exactly(wanted), "pixels unchanged": unchanged_share(canvas, result)}

    return Case(canvas, word_edit(old, new, rng, HELD_OUT_EDITS), judge)


def detail_kept(result: Tensor, photo: Tensor) -> Figures:
    """The correlation of their brightness, less its mean over a square of pixels."""

    def correlation(radius: int) -> float:
        details = [(grey(x) - blur(grey(x), radius)).flatten() for x in (result, photo)]
        return float(torch.stack(details).corrcoef()[0, 1])

    return {"correlation of detail, 5x5": correlation(2), "9x9": correlation(4), "13x13": correlation(6)}


def photo_sepia(photo: Tensor, seed: int) -> Case:
    def judge(result: Tensor) -> Figures:
        return detail_kept(result, photo) | {"dB from true sepia": psnr(result, restyle(photo, "sepia"))}

    return Case(canvas_of("style", photo), "sepia", judge)


def photo_add(photo: Tensor, seed: int) -> Case:
    canvas = canvas_of("edit", photo)

    def judge(result: Tensor) -> Figures:
        is_red = shade_errors(result / 2 + 0.5, torch.tensor(COLOURS["red"])[:, None, None]) < 0.13
        new_red = is_red & ((result - photo).abs().amax(0) > 0.1)
        things, _, unexplained = find_objects(torch.where(new_red, list(COLOURS).index("red"), BACKGROUND))
        one_ball = [thing.shape for thing in things] == ["ball"] and not has_patch(unexplained)
        kept = unchanged_share(canvas, result)
        return {
            "one red ball": one_ball,
            "pixels unchanged": kept,
            "one ball, and 70% unchanged": one_ball and kept >= 0.7,
        }

    return Case(canvas, "Add a red ball", judge)


def photo_fill(photo: Tensor, seed: int) -> Case:
    return fill_case(photo, inpainting_mask(HEIGHT, random.Random(seed), local=seed % 2 == 0), "")


ON_THE_WORLD: dict[str, Callable[[int], Case]] = {
    "inpaint": inpaint,
    "outpaint": outpaint,
    "style": style,
    "remove": partial(edit, verb="remove"),
    "add": partial(edit, verb="add"),
    "replace": partial(edit, verb="replace"),
    "inpaint-described": partial(inpaint, described=True),
    "outpaint-described": partial(outpaint, described=True),
}
ON_PHOTOS = {"photo-sepia": photo_sepia, "photo-add": photo_add, "photo-fill": photo_fill}


def results_of(model: Canvas360, cases: Sequence[Case], seeds: Sequence[int]) -> list[Tensor]:
    """An edit that is refused, for repainting too much, returns its input."""
    canvases = [case.canvas for case in cases]
    prompts = [case.prompt for case in cases]
    drawn = torch.cat([draw(model, canvases[part], prompts[part], seeds[part]) for part in batches(model, len(cases))])

    def pasted(canvas: Canvas, picture: Tensor, prompt: str) -> Tensor:
        try:
            return to_tensor(paste_back(model, canvas, picture, prompt))
        except InputError:
            return to_tensor(canvas.image)

    return in_threads(pasted, canvases, drawn, prompts)


def measure(model: Canvas360, cases: Sequence[Case], seeds: Sequence[int]) -> tuple[Figures, list[Cell]]:
    results = results_of(model, cases, seeds)
    figures = means(in_threads(lambda case, result: case.judge(result), cases, results))
    cells = []
    for case, result in zip(cases[:30], results, strict=False):
        cells += [(case.prompt, context_for(case.canvas, HEIGHT)[0]), ("", result)]
    given = torch.stack([context_for(case.canvas, HEIGHT)[0] for case in cases])
    return figures | {"seam": seam_ratio(torch.stack(results)), "seam of the input": seam_ratio(given)}, cells


def read_photos(folder: Path) -> list[Tensor]:
    return [read_panorama(path, HEIGHT) for path in sorted(folder.iterdir()) if path.suffix.lower() in FORMATS]


def run_check(name: str, model: Canvas360, args: argparse.Namespace) -> None:
    seeds = range(args.first_seed, args.first_seed + args.count)
    if name in ON_THE_WORLD:
        cases = in_threads(ON_THE_WORLD[name], seeds)
    else:  # each photo as often as it takes
        photos = read_photos(args.photos)
        cases = [ON_PHOTOS[name](photos[i % len(photos)], seed) for i, seed in enumerate(seeds)]
        if name == "photo-sepia":
            through_vae = model.decode(model.encode(torch.stack(photos))).cpu()
            report("the VAE alone", means(in_threads(detail_kept, through_vae, photos)))
    report(name, *measure(model, cases, seeds), args.sheets)


@short_errors()
def main(argv: list[str] | None = None) -> None:
    names = [*ON_THE_WORLD, *ON_PHOTOS]
    parser = check_parser(__doc__, names, names)
    parser.add_argument("--stage", type=int, choices=[1, 2], default=2, help="the adapter's stage (default: 2)")
    args = parser.parse_args(argv)
    model = load_checked(args, args.stage)
    for name in args.only:
        if (name in ON_THE_WORLD or args.photos) and (args.stage == 2 or name.endswith("described")):
            run_check(name, model, args)


if __name__ == "__main__":
    main()
