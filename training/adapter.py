"""What `pretrain.py` and `finetune.py` share: a run that trains a LoRA, given the stage's data and training step."""

import argparse
from collections.abc import Callable
from dataclasses import asdict

import torch
from torch import Tensor

from data import Batch, Batches, DataSet
from devices import pick_device, ranks, say
from errors import InputError
from files.image_folder import FolderPairs
from files.pictures import save_sheet
from loaders.adapters import write_adapter
from loading import Choice, load_for_training
from lora import factors_of
from model import Canvas360, Layout
from recipe import Recipe
from training.run_folder import RunFolder
from training.trainer import Trainer

Step = Callable[[Canvas360, Batch, Recipe], dict[str, Tensor]]


def world_scenes(choice: Choice) -> int:
    if not choice.base.world_scenes:
        raise InputError(f"{choice.base.name} needs --data, a folder of captioned panoramas")
    return choice.base.world_scenes


def train_adapter(
    args: argparse.Namespace, choice: Choice, recipe: Recipe, layout: Layout, data: DataSet, training_step: Step
) -> None:
    base, start = choice.base.name, choice.adapter.fingerprint() if choice.adapter else "none"
    sources = {"stage": layout.stage, "base": base, "lora": start, "data": data.identity(), "ranks": ranks()}
    run, steps = RunFolder(args.out, sources | asdict(recipe), args.given), recipe.steps(len(data), ranks())
    origin = f", from the adapter {choice.adapter.name}," if choice.adapter else ""
    say(f"Stage {layout.stage} of {base}{origin} on {args.data or 'its world'}: {steps} steps, saved in {args.out}")
    if isinstance(data, FolderPairs) and (lacking := data.lacking_tasks()):
        say(f"No row teaches {' or '.join(lacking)}. synthesize.py makes such rows.")
    model = load_for_training(choice, layout, recipe, pick_device(args.device), args.memory)
    batches = Batches(data, model, recipe)

    def publish() -> None:
        write_adapter(args.out / "adapter.safetensors", factors_of(model.dit), base, layout)

    def preview_column(seed: int) -> Tensor:
        """RGB over depth; or the context, the result and the target."""
        caption = data.caption(-1 - seed, seed)
        if layout.stage == 1:
            return model.generate(caption, seed).cpu()
        target, context = data.pictures(-1 - seed, seed)
        return torch.stack([context, model.generate(caption, seed, context=context)[0].cpu(), target])

    def preview(step: int) -> None:
        if recipe.previews:
            columns = [preview_column(seed) for seed in range(recipe.previews)]
            save_sheet(list(torch.stack(columns, dim=1)), args.out / "previews" / f"{step:06}.png")

    trainer = Trainer(model.dit, lambda numbers: training_step(model, batches[numbers], recipe), recipe, run)
    trainer.train(steps, publish, preview)
    say(
        f"Sample from it with --lora {args.out} "
        + ("--prompt TEXT" if layout.stage == 1 else "--task TASK --image FILE")
    )
