"""The ablations' stand-in for FLUX.1-dev: a DiT that has seen perspective views, and never a panorama or a depth map.

As in FLUX, the VAE and the text encoders are trained beforehand, and frozen. They are nano's.
"""

import random
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from canvas360.bases import load_text
from canvas360.checkpoint import RunFolder
from canvas360.devices import DTYPES, autocast
from canvas360.seeds import generator_for, seed_for
from canvas360.storage import write_json
from flow import interpolate, shift_time
from flux_dit import pack
from losses import flow_loss
from nano import NANO, train_base
from nano.save import save_part
from recipe import Recipe
from rope import image_ids
from scripts.ablation.data import VALIDATION_ROWS, EncodedRows
from scripts.ablation.plan import Sizes
from trainer import Trainer

CONFIG = replace(train_base.CONFIG, num_single_layers=3)
TEXT_LENGTH = 32
RECIPE = replace(train_base.RECIPE, val_samples=VALIDATION_ROWS)


def prepare_base(weights: Path, sizes: Sizes) -> None:
    """Everything in the base's folder but its DiT. Its `canvas360.json` has the recipe that all adapters share."""
    not_shared = shutil.ignore_patterns("transformer", "stage*", "canvas360.json")
    shutil.copytree(NANO, weights, ignore=not_shared, dirs_exist_ok=True)
    recipe = {
        "height": RECIPE.height,
        "t_shift": RECIPE.t_shift,
        "prompt_dropout": RECIPE.prompt_dropout,
        "targets": ".*",
        "dropout": 0.0,
        "batch_size": sizes.batch,
        "grad_accum": 1,
        "lr": sizes.lr,
        "betas": RECIPE.betas,
        "warmup": 0.02,
        "decay": 0.8,
        "muon": True,
        "save_every": sizes.steps,
        "val_samples": VALIDATION_ROWS,
        "previews": 0,
        "keep_adapters": 0,
        "cache_latents": True,
        "checkpoint_blocks": False,
    }
    settings = {"text_length": TEXT_LENGTH, "guidance": 3.0, "recipe": recipe, "stage2": {"guidance": 1.0}}
    write_json(weights / "canvas360.json", settings)


def is_trained(weights: Path) -> bool:
    return any((weights / "transformer").glob("*.safetensors"))


def train_on_views(views: EncodedRows, recipe: Recipe, run: Path, weights: Path, device: str) -> None:
    """The DiT goes into `weights` only once it is finished."""
    torch.manual_seed(recipe.seed)
    dit = train_base.new_dit(CONFIG).to(device)
    if recipe.compile:
        dit.compile_blocks()

    captions = sorted({"", *views.captions.values()})
    caption_index = {caption: index for index, caption in enumerate(captions)}
    with torch.no_grad():
        text = load_text(weights, TEXT_LENGTH).to(device)(captions)
    view_index = {key: index for index, key in enumerate(views.encoded)}
    grids = pack(torch.cat(list(views.encoded.values()))).to(device)  # [views, H, W, D]
    ids = image_ids([0], grids.shape[1], torch.arange(grids.shape[2])).to(device)

    def pick(number: int) -> tuple[int, int]:
        """A sample's view and its caption, as indices."""
        rng = random.Random(seed_for(recipe.seed, "view", number))
        row = number if number < 0 else rng.randrange(len(views))
        caption = "" if rng.random() < recipe.prompt_dropout else views.captions[row]
        return view_index[row, rng.random() < 0.5], caption_index[caption]

    def losses(numbers: range) -> dict[str, Tensor]:
        view, caption = torch.tensor([pick(number) for number in numbers], device=device).T
        generator = generator_for(recipe.seed, "noise", numbers[0])
        x0 = grids[view].flatten(1, 2)  # [B, N, D]
        x1 = torch.randn(x0.shape, generator=generator).to(device)
        t = shift_time(torch.rand(len(x0), generator=generator), recipe.t_shift).to(device)
        with autocast(x0.device, DTYPES[recipe.precision]):
            v = dit(interpolate(x0, x1, t), ids, t, torch.ones_like(t), text.tokens[caption], text.pooled[caption])
        return {"loss": flow_loss(v, x1 - x0)}

    folder = RunFolder(run, asdict(recipe) | {"data": views.identity()})
    Trainer(dit, losses, recipe, folder).train(recipe.steps(len(views), 1), lambda: None, lambda step: None)
    save_part(dit.cpu(), CONFIG, weights / "transformer")
