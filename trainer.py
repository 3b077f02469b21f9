"""The one training loop, shared by every command that trains.

A command supplies `losses(numbers)`, which makes those samples and returns their losses. Samples
are numbered 0, 1, 2, ... across the whole run and all its ranks; the fixed validation samples are
-1, -2, ... Everything random follows from the number, so the step is the only position to save.

Under torchrun this is data parallelism: each rank takes its share of a step's numbers, and the
gradients are summed once a step, after accumulation.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from tqdm import tqdm

from devices import rank, ranks, sum_over_ranks
from errors import InputError
from muon import Muon
from recipe import Recipe
from run_folder import RunFolder
from seeds import seed_for

Losses = Callable[[range], dict[str, Tensor]]  # means over the samples; "loss" is minimised, the rest are logged
MAX_BAD_STEPS = 20  # in a row. fp16's loss scale starts at 2^16 and halves at each one


def make_optimizers(weights: dict[str, nn.Parameter], recipe: Recipe) -> list[torch.optim.Optimizer]:
    def for_muon(name: str, weight: Tensor) -> bool:
        return recipe.muon and "block" in name and "norm" not in name and weight.ndim > 1 and min(weight.shape[:2]) >= 8

    matrices = [weight for name, weight in weights.items() if for_muon(name, weight)]
    others = [weight for name, weight in weights.items() if not for_muon(name, weight)]
    optimizers: list[torch.optim.Optimizer] = [Muon(matrices, recipe.lr)] if matrices else []
    if others:
        optimizers.append(torch.optim.AdamW(others, recipe.lr, recipe.betas, recipe.eps, weight_decay=0, fused=True))
    return optimizers


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, so that the loop can finish its step and save."""
    requested = threading.Event()
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Trainer:
    """Trains those of `model`'s parameters that require gradients."""

    def __init__(self, model: nn.Module, losses: Losses, recipe: Recipe, run: RunFolder) -> None:
        self.model, self.losses, self.recipe, self.run = model, losses, recipe, run
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.device = next(iter(self.weights.values())).device
        self.optimizers = make_optimizers(self.weights, recipe)
        self.scaler = torch.GradScaler(self.device.type, enabled=recipe.precision == "fp16")

    def train(self, steps: int, publish: Callable[[], None], preview: Callable[[int], None]) -> None:
        """At every save, rank 0 calls `publish()` to write the weights, and `preview(step)` to draw pictures."""
        start, bad_steps = self.resume(), 0
        if start == 0:
            self.run.log({"step": 0, "val_loss": self.validate()})
        elif start == steps and rank() == 0:
            print(f"{self.run.path} is already finished.")
            publish()  # in case the run was killed between its last save and this
        bar = tqdm(range(start + 1, steps + 1), initial=start, total=steps, unit="step", disable=rank() > 0)
        with stop_requests() as requested:
            for step in bar:
                row = self.step(step, self.recipe.learning_rate(step, steps))
                bar.set_postfix({name: f"{value:.4f}" for name, value in row.items() if "loss" in name}, refresh=False)

                bad_steps = 0 if row else bad_steps + 1
                if bad_steps == min(MAX_BAD_STEPS, steps):
                    raise InputError(
                        f"the loss or its gradient was not finite for {bad_steps} steps in a row. The last save in "
                        f"{self.run.path} is unchanged. Try --precision bf16 or a lower --lr."
                    )
                stop = torch.tensor(float(requested.is_set()), device=self.device)
                sum_over_ranks([stop])
                saving = stop or step == steps or (row and step % self.recipe.save_every == 0)
                if saving and not stop:
                    row["val_loss"] = self.validate()
                self.run.log({"step": step, **row})
                if saving and rank() == 0:
                    self.save(step)
                    publish()
                    if not stop:
                        preview(step)
                if stop:
                    bar.close()
                    sys.exit(f"Stopped and saved at step {step}. The same command resumes.")

    def step(self, step: int, lr: float) -> dict[str, float]:
        """One update. Returns the mean losses, or nothing if the gradient was not finite and so not used."""
        size, parts = self.recipe.batch_size, self.recipe.grad_accum * ranks()
        totals: dict[str, Tensor] = {}
        self.model.train()
        for part in range(rank(), parts, ranks()):
            first = ((step - 1) * parts + part) * size
            torch.manual_seed(seed_for(self.recipe.seed, "dropout", first))
            losses = self.losses(range(first, first + size))
            self.scaler.scale(losses["loss"] / parts).backward()
            totals = {name: totals.get(name, 0) + loss.detach() / parts for name, loss in losses.items()}
        sum_over_ranks([*(w.grad for w in self.weights.values() if w.grad is not None), *totals.values()])

        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self.recipe.max_grad_norm)
        finite = bool(norm.isfinite())
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = lr
            if finite:
                optimizer.step()
            optimizer.zero_grad()
        self.scaler.update()
        return {name: float(x) for name, x in totals.items()} | {"grad_norm": float(norm), "lr": lr} if finite else {}

    @torch.no_grad()
    def validate(self) -> float:
        self.model.eval()
        numbers, size = range(-self.recipe.val_samples, 0), self.recipe.batch_size
        total = torch.zeros((), device=self.device)
        for first in range(rank() * size, len(numbers), ranks() * size):
            batch = numbers[first : first + size]
            total += self.losses(batch)["loss"] * len(batch)
        sum_over_ranks([total])
        return float(total) / len(numbers)

    def save(self, step: int) -> None:
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        self.run.save({"step": step, "weights": weights, "optimizers": optimizers, "scaler": self.scaler.state_dict()})

    def resume(self) -> int:
        """Takes up the run's saved state, if it has one, and returns the number of steps done."""
        state = self.run.resume()
        if state is None:
            return 0
        for name, weight in self.weights.items():
            weight.data.copy_(state["weights"][name])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.scaler.load_state_dict(state["scaler"])
        return state["step"]
