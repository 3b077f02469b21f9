"""The flags of a command that trains an adapter, and the recipe that they make."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from checkpoint import Base
from devices import DTYPES
from flags import COUNT, HEIGHT, NOT_NEGATIVE, POSITIVE, SEED, make_parser, number
from padding import PADDINGS
from recipe import Recipe


def parse_flags(description: str | None, out: str, argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(description)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="a folder of captioned panoramas (default, for nano only: its world)")
    add("--depth-scale", type=POSITIVE, metavar="X", help="metres per unit of the depth files: 0.001 for millimetres")
    add(
        "--out",
        type=Path,
        default=Path(out),
        metavar="RUN_DIR",
        help="the same command again resumes it (default: %(default)s)",
    )
    add("--base", help="nano, flux-dev, a path or a hub id (default: the base of --lora, else nano)")
    add("--lora", metavar="START", help="an adapter to continue: a run folder, a file or a hub id (default: none)")
    add("--device", help="such as cpu or cuda (default: each rank's accelerator, else the CPU)")

    group = parser.add_argument_group(
        "recipe", "The defaults shown are the paper's. nano has its own, in nano/weights/canvas360.json."
    )

    def setting(flag: str, text: str, **options: Any) -> None:
        default = getattr(Recipe, flag[2:].replace("-", "_"))
        group.add_argument(flag, help=text + ("" if default is None else f" (default: {default})"), **options)

    switch = argparse.BooleanOptionalAction
    setting("--height", "in pixels; the width is twice this", type=HEIGHT)
    setting("--padding", "the ghost columns", choices=PADDINGS)
    setting("--depth", "generate depth beside RGB", action=switch)
    setting("--depth-offset", "T_d of Eq. 4; 0 switches it off", type=number(int, 0, 1000))
    setting("--sim-weight", "lambda of Eq. 6; 0 switches it off", type=NOT_NEGATIVE)
    setting("--max-steps", f"the length of the run (default: {Recipe.epochs} epochs)", type=COUNT)
    setting("--batch-size", "samples a pass, on each rank", type=COUNT)
    setting("--grad-accum", "passes a step", type=COUNT)
    setting("--lr", "the learning rate", type=POSITIVE)
    setting("--precision", "fp16 is the default on CUDA only, and fp32 elsewhere", choices=list(DTYPES))
    setting("--seed", "of the order, augmentation, noise and the new LoRA", type=SEED)
    setting("--save-every", "steps between saves", type=COUNT)
    return parser.parse_args(argv)


def make_recipe(base: Base, args: argparse.Namespace, device: torch.device) -> Recipe:
    """The paper's recipe, under the base's own, under the flags."""
    recipe = base.recipe
    if recipe.precision == "fp16" and device.type != "cuda":
        recipe = replace(recipe, precision="fp32")
    given = {each.name: getattr(args, each.name, None) for each in fields(Recipe)}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return replace(recipe, **changes)
