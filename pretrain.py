"""Stage 1 (Section 3.2): teach a FLUX to generate a panorama and its depth together.

python pretrain.py                                                     nano, on its ray-traced world
python pretrain.py --data DIR --no-depth                               nano, on your panoramas
torchrun --nproc_per_node 8 pretrain.py --base flux-dev --data DIR     the paper's recipe
"""

import random
from dataclasses import asdict

import torch
from torch import Tensor

from adapters import write_adapter
from data import Batch, Batches, Panoramas, World
from devices import pick_device, process_group, rank, ranks
from errors import InputError, short_errors
from flow import interpolate
from hub import lasting_name
from image_folder import ImageFolder
from images import save_sheet
from loading import choose, load_for_training
from lora import factors_of
from losses import stage1_losses
from model import Canvas360, Layout
from padding import add_ghosts, supervised
from recipe import Recipe
from run_folder import RunFolder
from train_flags import make_recipe, parse_flags
from trainer import Trainer


def training_step(model: Canvas360, batch: Batch, recipe: Recipe) -> dict[str, Tensor]:
    x0, x1, t, captions = batch  # [B, M, H, W, D]: RGB and depth tokens, and their noise
    padding = model.layout.padding
    x_t = interpolate(x0, x1, t)  # Eq. 1
    v = model.velocity(x_t, t, model.read(captions), recipe.guidance)  # Eq. 3, 4: [B, M, H, W + 2, D]
    target = add_ghosts(x1 - x0, padding)  # a ghost's target is its twin's velocity
    return stage1_losses(supervised(v, padding), supervised(target, padding), recipe.sim_weight)  # Eq. 2, 5, 6


@short_errors()
def main(argv: list[str] | None = None) -> None:
    args = parse_flags(__doc__, "runs/pretrain", argv)
    device, choice = pick_device(args.device), choose(args.base, args.lora)
    recipe = make_recipe(choice.base, args, device)
    layout = Layout(recipe.height, recipe.padding, (0, recipe.depth_offset) if recipe.depth else (0,), recipe.prefix)

    data: Panoramas
    if args.data:
        data = ImageFolder(args.data, recipe.height, recipe.depth, args.depth_scale)
    elif choice.base.world_scenes:
        data = World(choice.base.world_scenes, recipe.height, recipe.depth)
    else:
        raise InputError(f"{choice.base.name} needs --data, a folder of captioned panoramas")
    sources = {"stage": 1, "base": choice.base.name, "lora": lasting_name(args.lora or "none"), "data": data.identity()}
    run = RunFolder(args.out, {**sources, "ranks": ranks(), **asdict(recipe)})

    steps = recipe.steps(len(data), ranks())
    if rank() == 0:
        print(f"Stage 1 of {choice.base.name} on {args.data or 'its world'}: {steps} steps, saved in {args.out}")
    model = load_for_training(choice, layout, recipe, device)
    batches = Batches(data, model, recipe)

    def publish() -> None:
        write_adapter(args.out / "adapter.safetensors", factors_of(model.dit), choice.base.name, 1, layout)

    def preview(step: int) -> None:
        pictures = [
            model.generate(data.caption(-1 - seed, random.Random(seed)), seed) for seed in range(recipe.previews)
        ]
        save_sheet(list(torch.stack(pictures, dim=1)), args.out / "previews" / f"{step:06}.png")

    with process_group(device):
        trainer = Trainer(model.dit, lambda numbers: training_step(model, batches[numbers], recipe), recipe, run)
        trainer.train(steps, publish, preview)
    if rank() == 0:
        print(f"Sample from it with --lora {args.out}")


if __name__ == "__main__":
    main()
