"""Which optimiser trains which weight."""

import torch
from torch import Tensor, nn

from recipe import Recipe
from training.muon import Muon


def make_optimizers(weights: dict[str, nn.Parameter], recipe: Recipe) -> list[torch.optim.Optimizer]:
    def for_muon(name: str, weight: Tensor) -> bool:
        return recipe.muon and "block" in name and "norm" not in name and weight.ndim > 1 and min(weight.shape[:2]) >= 8

    matrices = [weight for name, weight in weights.items() if for_muon(name, weight)]
    others = [weight for name, weight in weights.items() if not for_muon(name, weight)]
    dtype = torch.bfloat16 if recipe.precision == "bf16" else torch.float32
    optimizers: list[torch.optim.Optimizer] = [Muon(matrices, recipe.lr, dtype)] if matrices else []
    if others:
        optimizers.append(torch.optim.AdamW(others, recipe.lr, recipe.betas, recipe.eps, weight_decay=0, fused=True))
    return optimizers
