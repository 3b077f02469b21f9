"""`sample.py`'s flags. `generate.py` shares those of the solver and the model. `Pipeline` checks their values."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from canvas360.cli.flags import SEED, Add, add_device_flags, make_parser
from canvas360.depth import CLIP_METRES
from canvas360.devices import DTYPES
from canvas360.export import OPENING_YAW
from canvas360.options import SOLVER_ORDERS, Options
from canvas360.partial_views import DEFAULT_LENS
from canvas360.prompts import TASKS
from canvas360.public import ADAPTERS, BASES
from canvas360.results import SAMPLES
from padding import PADDINGS

MODEL_FLAGS = ("base", "lora", "lora_scale", "height", "padding", "device", "precision", "memory", "compile")


def add_solver_flags(add: Add) -> None:
    add("--seed", type=SEED, default=0, help="random seed (default: %(default)s)")
    add("--height", type=int, help="the model's height in pixels, half its width (default: the adapter's or base's)")
    add("--steps", type=int, help="solver steps (default: the model's, usually 28; 4/7 of that with dpm-solver)")
    text = "dpm-solver is of second order, and needs fewer steps (default: %(default)s)"
    add("--solver", choices=list(SOLVER_ORDERS), default=Options.solver, help=text)
    add("--guidance", type=float, help="how closely to follow the prompt (default: the model's)")
    add("--negative-prompt", help="what to steer away from, with a second pass a step (default: none)")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--base", help=f"nano, {', '.join(BASES)}, a path or a hub id (default: the base of --lora, else nano)")
    text = f"a run folder, a file, a hub id or a file in one, {', '.join(ADAPTERS)} or none. Repeat it for several"
    add("--lora", action="append", help=f"{text} (default: the base's own for the task, if it has one)")
    add("--lora-scale", type=float, nargs="+", action="extend", help="the strength of each adapter (default: 1)")
    add("--padding", choices=PADDINGS, help="the ghost columns (default: the adapter's, else velocity)")
    switch = argparse.BooleanOptionalAction
    add("--wrap-vae", action=switch, help="encode and decode across the seam (default: yes, but for stock FLUX)")
    text = "move the seam at each step, unless the prompt or the adapter fixes the yaw"
    add("--turn", action=switch, help=f"{text} (default: yes, but for stock FLUX, DiT360 and Fill)")
    add_device_flags(add)
    add("--compile", action=switch, help="torch.compile each block (default: where that saves time over the command)")
    add("--precision", choices=list(DTYPES), help="the DiT's (default: fp32 on a CPU, else bf16 where it is fast)")


def pipeline_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags of the model and the solver, for `Pipeline`."""
    return {name: getattr(args, name) for name in (*MODEL_FLAGS, *(option.name for option in fields(Options)))}


def parse_flags(description: str | None, argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(description)
    add = parser.add_argument
    add("--prompt", help="what to draw, a style's name, or an edit (default: empty, for inpaint and outpaint only)")
    add("--count", type=int, default=1, help="how many panoramas, from successive seeds (default: %(default)s)")
    add_solver_flags(add)

    add = parser.add_argument_group("starting from a picture").add_argument
    add("--task", choices=TASKS, help="what to do with --image (default: none, which draws from the prompt alone)")
    add("--image", type=Path, help="a 2:1 panorama; to outpaint, also a photo or a part of a panorama (default: none)")
    text = "a 2:1 picture, white where it may change; or the word black, for the image's own black area"
    add("--mask", help=f"{text} (default: none)")
    text = "mask all within DEG of straight down, as for a tripod (default: no cap; with no DEG, %(const)s)"
    add("--nadir", nargs="?", const=30.0, type=float, metavar="DEG", help=text)
    text = "the horizontal field of view: up to 170 for a photo, and more for a sweep or a band of a panorama"
    add("--fov", type=float, metavar="DEG", help=f"{text} (default: from its EXIF, else a {DEFAULT_LENS} mm lens)")
    add("--yaw", type=float, metavar="DEG", help="how far to the right its centre goes (default: 0)")
    add("--pitch", type=float, metavar="DEG", help="how far above the horizon its centre goes (default: 0)")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, metavar="F.png", help=f"PNG, JPEG, WebP or TIFF (default: a new name in {SAMPLES}/)")
    add("--scene", choices=list(CLIP_METRES), help="makes depth's white 10 m or 100 m (default: no unit)")
    text = "also F.html, to look around in (default: no)"
    add("--viewer", nargs="?", const="front", choices=list(OPENING_YAW), help=text)
    add("--cube", action="store_true", help="also the six cube faces, F.front.png and so on")
    add("--points", action="store_true", help="also F.ply, a coloured point cloud from the depth")

    add_model_flags(parser)
    return parser.parse_args(argv)
