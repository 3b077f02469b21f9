"""The ablations' pieces of work. Each leaves a file when it ends, and is skipped once that file is there.

data/*.safetensors            the encoded rows
base/                         the base's weights
controls/figures.json         the measures of true rooms, broken ones and the base's own pictures
seed*/RUN/figures.json        a run's measures, beside its adapter and its first samples
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

import finetune
import pretrain
from canvas360.devices import DTYPES
from canvas360.loading import load_model
from canvas360.prompts import instruction
from canvas360.sheets import save_sheet
from canvas360.storage import write_json
from model import Canvas360
from nano.judge import HEIGHT
from nano.pairs import render_pair
from nano.unseen import FIRST_SEED, plain_rooms
from nano.world import Scene, describe
from scripts.ablation.base import RECIPE as BASE_RECIPE
from scripts.ablation.base import train_on_views
from scripts.ablation.controls import controls
from scripts.ablation.data import EncodedRows, completion, open_rows
from scripts.ablation.draw import draw
from scripts.ablation.measure import Figures, measure_completions, measure_panoramas
from scripts.ablation.plan import MORE_SAMPLERS, RUNS, Sampler, Sizes

SHOWN = 4  # samples of each run, in the pictures


def unseen_rooms(seed: int, count: int) -> dict[int, Scene]:
    """Rooms by their noise's seed. The runs of one training seed share them, and no other seed has them."""
    return plain_rooms(count, FIRST_SEED * (1 + seed))


def save_shown(pictures: Tensor, path: Path) -> None:
    """The first of `pictures` [N, M, 3, H, W]: a row for each of the M."""
    save_sheet(pictures[:SHOWN].cpu().transpose(0, 1), path)


@contextmanager
def logged_to(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".txt").open("a") as log, redirect_stdout(log), redirect_stderr(log):
        yield


@dataclass(frozen=True)
class Experiment:
    out: Path
    sizes: Sizes
    device: str
    precision: str
    compile: bool

    def folder(self, seed: int, name: str) -> Path:
        return self.out / f"seed{seed}" / name

    def is_measured(self, seed: int, name: str) -> bool:
        return (self.folder(seed, name) / "figures.json").exists()

    def row_count(self, kind: str) -> int:
        return self.sizes.views if kind == "views" else self.sizes.rooms

    def rows(self, kind: str, images: int) -> EncodedRows:
        return open_rows(self.out / "data", kind, self.row_count(kind), images)

    def true_latents(self) -> Tensor:
        return torch.cat(list(self.rows("panoramas", 1).encoded.values()))

    def train_base(self) -> None:
        run = self.out / "base-run"
        recipe = replace(BASE_RECIPE, max_steps=self.sizes.base_steps, batch_size=self.sizes.base_batch)
        recipe = replace(recipe, precision=self.precision, compile=self.compile)
        with logged_to(run):
            train_on_views(self.rows("views", 1), recipe, run, self.out / "base", self.device)

    def load(self, adapter: Path | str, padding: str | None = None) -> Canvas360:
        """In fp32 first, which merges the adapter: at this width, a LoRA kept apart is a third of the work."""
        model = load_model(self.out / "base", adapter, padding=padding, device=self.device, precision="fp32")
        model.dit.to(DTYPES[self.precision])
        if self.compile:
            model.dit.compile_blocks()
        return model

    def measure_controls(self) -> None:
        model = self.load("none", padding="none")
        rooms = unseen_rooms(0, self.sizes.samples)
        scenes = list(rooms.values())
        figures = {}
        for label, pictures in controls(scenes):
            figures[label] = measure_panoramas(pictures.to(self.device), scenes, model.vae, self.true_latents())
        pictures = draw(model, Sampler(), list(map(describe, scenes)), list(rooms), self.sizes.solver_steps, None)
        figures["The base, with no adapter"] = measure_panoramas(pictures, scenes, model.vae, self.true_latents())
        save_shown(pictures, self.out / "controls" / "base.png")
        write_json(self.out / "controls" / "figures.json", figures)

    def train(self, seed: int, name: str) -> None:
        run = RUNS[name]
        flags = {
            "--base": self.out / "base",
            "--lora": self.folder(seed, run.start) if run.start else "none",
            "--out": self.folder(seed, name),
            "--seed": seed,
            "--max-steps": run.length * self.sizes.steps,
            "--device": self.device,
            "--precision": self.precision,
        }
        argv = [f"{flag}={value}" for flag, value in flags.items()] + run.flags.split()
        if self.compile:
            argv.append("--compile")
        if run.stage == 1:
            pretrain.main(argv, self.rows("panoramas", 1 if "--no-depth" in argv else 2))
        else:
            finetune.main(argv, self.rows("pairs", 2))

    def measure_stage1(self, model: Canvas360, seed: int, name: str) -> dict[str, Figures]:
        rooms = unseen_rooms(seed, self.sizes.samples)
        captions = [describe(room) for room in rooms.values()]
        figures = {}
        for label, sampler in ({"plain": Sampler()} | MORE_SAMPLERS.get(name, {})).items():
            pictures = draw(model, sampler, captions, list(rooms), self.sizes.solver_steps, None)
            save_shown(pictures, self.folder(seed, name) / f"{label}.png")
            figures[label] = measure_panoramas(pictures, list(rooms.values()), model.vae, self.true_latents())
        return figures

    def measure_stage2(self, model: Canvas360, seed: int, name: str) -> dict[str, Figures]:
        rooms = unseen_rooms(seed, self.sizes.samples // 2)
        pairs = [completion(room, FIRST_SEED * (1 + seed) + index) for index, room in enumerate(rooms.values())]
        targets, contexts = torch.stack([render_pair(pair, HEIGHT) for pair in pairs], dim=1)
        prompts = [instruction(pair.task, pair.words) for pair in pairs]
        pictures = draw(model, Sampler(), prompts, list(rooms), self.sizes.solver_steps, contexts)[:, 0]
        save_shown(torch.stack([pictures.cpu(), contexts], dim=1), self.folder(seed, name) / "plain.png")
        return {"plain": measure_completions(pictures, pairs, targets)}

    def train_and_measure(self, seed: int, names: list[str]) -> None:
        """In order, so that a run may continue an earlier one."""
        for name in names:
            folder = self.folder(seed, name)
            with logged_to(folder):
                began = time.monotonic()
                self.train(seed, name)
                trained = time.monotonic()
                if self.is_measured(seed, name):
                    continue
                model = self.load(folder)
                measure = self.measure_stage1 if RUNS[name].stage == 1 else self.measure_stage2
                figures = measure(model, seed, name)
                print(f"Trained in {trained - began:.0f} s, and measured in {time.monotonic() - trained:.0f} s")
            write_json(folder / "figures.json", figures)
