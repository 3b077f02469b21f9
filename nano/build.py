"""Builds nano, a phase at a time. A phase that was stopped resumes when it is run again.

    python -m nano.build vae
    python -m nano.build base
    python -m nano.build stage1 --start FILE      docs/nano.md says which file
    python -m nano.build stage2 --start FILE

The result is in runs/nano/weights. To bundle it, copy that folder over nano/weights. With no base there, the adapters
are trained on the bundled one.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from canvas360.adapters import read_adapter, write_adapter
from canvas360.bases import load_base, load_vae, open_base
from canvas360.checkpoint import RunFolder, lock_run
from canvas360.cli.flags import COUNT, add_device_flag, add_plain_flag, make_parser
from canvas360.devices import DTYPES, autocast, pick_device
from canvas360.errors import short_errors
from lora import Factors, new_factors
from model import Layout
from nano import train_base, train_vae
from nano.lessons import Pairs, Panoramas
from nano.train_adapter import Mix, adapter_losses, add_updates
from recipe import Recipe
from trainer import Trainer


class Phase(NamedTuple):
    """An adapter's training."""

    stage: int
    mix: Mix
    steps: int
    lr: float
    rank: int
    rows: int


PHASES = {
    "stage1": Phase(1, Mix(128, whole=7, band=4, rgb_band=7), steps=5500, lr=0.002, rank=64, rows=16_000),
    "stage2": Phase(2, Mix(48, whole=10, band=10), steps=7500, lr=0.002, rank=128, rows=32_000),
}
SCENES = {"vae": 1500, "base": 8000}
GUIDANCE = 2.0  # for sampling stage 1. More bends its depth


def widened(factors: Factors, rank: int) -> Factors:
    """The same update, of at least `rank`. A's new rows are as large as its old ones, so that they count at once."""
    wider = {}
    for name, (a, b) in factors.items():
        more = max(rank - len(a), 0)
        wider[name] = torch.cat([a, a.std() * torch.randn(more, a.shape[1])]), F.pad(b, (0, more))
    return wider


def layout_of(stage: int, recipe: Recipe) -> Layout:
    layout = Layout(recipe.height, recipe.padding)
    if stage == 2:
        return replace(layout, context_offset=recipe.context_offset)
    layout = replace(layout, offsets=(0, recipe.depth_offset), prefix=recipe.prefix, depth_gamma=recipe.depth_gamma)
    return replace(layout, turns=False, guidance=GUIDANCE)


def train_adapter(args: argparse.Namespace) -> None:
    phase = PHASES[args.phase]
    weights = args.out / "weights"
    run = args.out / args.phase
    rows = args.scenes or phase.rows
    base = open_base(str(weights) if (weights / "transformer").exists() else "nano", phase.stage)
    recipe = replace(base.recipe, max_steps=args.max_steps or phase.steps, lr=phase.lr, decay=0.9, rank=phase.rank)
    recipe = replace(recipe, batch_size=1, val_samples=4, save_every=100, seed=20 + phase.stage)
    recipe = replace(recipe, precision="fp32" if args.plain else "bf16")
    layout = layout_of(phase.stage, recipe)

    model = load_base(base, layout).to(pick_device(args.device), torch.float32)
    torch.manual_seed(recipe.seed)
    factors = new_factors(model.dit, recipe.targets, recipe.rank)
    if args.start:
        start = {name.removeprefix("dit."): pair for name, pair in read_adapter(args.start).factors.items()}
        factors |= widened(start, recipe.rank)
    factors = add_updates(model.dit, factors)
    model.dit.forward = autocast(model.device, DTYPES[recipe.precision])(model.dit.forward)  # type: ignore[method-assign]

    def export() -> None:
        for path in (run / "adapter.safetensors", weights / f"stage{phase.stage}.safetensors"):
            write_adapter(path, factors, "nano", layout, torch.float16, base.fingerprint)

    with lock_run(run):
        folder = RunFolder(run, asdict(recipe) | {"scenes": rows})
        cache = args.out / f"stage{phase.stage}-latents-{rows}-{base.fingerprint}.safetensors"
        source = (Panoramas if phase.stage == 1 else Pairs)(model, rows, cache)
        losses = adapter_losses(model, source, phase.mix, recipe)
        Trainer(model.dit, losses, recipe, folder).train(recipe.steps(rows, 1), export, preview=lambda step: None)


def train_part(args: argparse.Namespace) -> None:
    """The VAE or the base."""
    recipe = train_vae.RECIPE if args.phase == "vae" else train_base.RECIPE
    recipe = replace(recipe, max_steps=args.max_steps or recipe.max_steps)
    recipe = replace(recipe, batch_size=args.batch_size or recipe.batch_size)
    if args.plain:
        recipe = replace(recipe, precision="fp32", compile=False)
    scenes = args.scenes or SCENES[args.phase]
    run = args.out / args.phase
    weights = args.out / "weights"
    with lock_run(run):
        if args.phase == "vae":
            train_vae.train_vae(recipe, scenes, run, weights)
        else:
            train_base.train_base(load_vae(weights), recipe, scenes, run, weights)


@short_errors()
def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    own = "(default: the phase's own)"
    add("phase", choices=[*SCENES, *PHASES])
    add(
        "--out", type=Path, default=Path("runs/nano"), help="folder for the runs and the weights (default: %(default)s)"
    )
    add("--max-steps", type=COUNT, help=f"number of steps {own}")
    add("--scenes", type=COUNT, help=f"number of scenes to render {own}")
    add_plain_flag(add)
    parts = parser.add_argument_group("for the VAE and the base")
    parts.add_argument("--batch-size", type=COUNT, help=f"samples in a step {own}")
    adapters = parser.add_argument_group("for the adapters' phases")
    add_device_flag(adapters.add_argument)
    adapters.add_argument("--start", type=Path, metavar="FILE", help="adapter to continue (default: a new one)")
    args = parser.parse_args(argv)
    (train_adapter if args.phase in PHASES else train_part)(args)


if __name__ == "__main__":
    main()
