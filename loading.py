"""A base and an adapter, put together: ready to sample, or ready to train."""

from dataclasses import dataclass, replace

import torch

from adapters import Adapter, read_adapter
from checkpoint import Base, load_base, open_base
from devices import DTYPES, pick_device, sampling_precision
from errors import InputError
from hub import NANO, find_adapter
from lora import add_lora, new_factors
from model import Canvas360, Layout
from recipe import Recipe
from seeds import seed_for

BUNDLED_ADAPTER = NANO / "stage1.safetensors"


@dataclass(frozen=True)
class Choice:
    """What --base and --lora come to, before any large file is read."""

    base: Base
    adapter: Adapter | None

    @property
    def layout(self) -> Layout:
        """A foreign LoRA, like no adapter at all, gets no depth and no prefix."""
        return (self.adapter and self.adapter.layout) or Layout(self.base.recipe.height)


def choose(base: str | None, lora: str | None) -> Choice:
    """With no `base`, it is the one that the adapter records; else nano."""
    adapter = None if lora is None or lora == "none" else read_adapter(find_adapter(lora))
    return Choice(open_base(base or (adapter and adapter.base) or "nano"), adapter)


def choose_for_sampling(base: str | None, lora: str | None) -> Choice:
    return choose(base, str(BUNDLED_ADAPTER) if lora is None and base in (None, "nano") else lora)


def load_model(
    base: str | None = None,
    lora: str | None = None,
    *,
    height: int | None = None,
    padding: str | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> Canvas360:
    """A model to sample from. The arguments are `sample.py`'s flags; with none, this is nano with its adapter."""
    return load_for_sampling(choose_for_sampling(base, lora), height, padding, device, precision)


def load_for_sampling(
    choice: Choice, height: int | None, padding: str | None, device: str | None, precision: str | None
) -> Canvas360:
    adapter, layout, where = choice.adapter, choice.layout, pick_device(device)
    layout = replace(layout, height=layout.height if height is None else height, padding=padding or layout.padding)
    model = load_base(choice.base, layout, where, DTYPES[precision or sampling_precision(where)])
    if adapter:
        adapter.check_fits(model)
        add_lora(model, adapter.factors)
    return model.requires_grad_(False)


def load_for_training(choice: Choice, layout: Layout, recipe: Recipe, device: torch.device) -> Canvas360:
    """Only the LoRA trains. It starts from the chosen adapter, with new layers for the targets that it lacks."""
    model = load_base(choice.base, layout, device, DTYPES[recipe.precision])
    torch.manual_seed(seed_for(recipe.seed, "lora"))  # the same on every rank
    factors = {f"dit.{name}": pair for name, pair in new_factors(model.dit, recipe.targets, recipe.rank).items()}
    if adapter := choice.adapter:
        adapter.check_fits(model)
        if not all(name.startswith("dit.") for name in adapter.factors):
            raise InputError(f"{adapter.path} adapts a text encoder. Training starts only from a LoRA of the DiT.")
        factors |= adapter.factors
    add_lora(model, factors, recipe.alpha / recipe.rank, recipe.dropout)
    model.dit.checkpoint_blocks = recipe.checkpoint_blocks
    return model
