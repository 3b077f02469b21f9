"""pretrain.py and the loop under it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, read_log
from safetensors.torch import load_file

import pretrain
from adapters import read_adapter
from errors import InputError
from flux_dit import FluxDiT
from model import Layout
from muon import orthogonalise
from recipe import Recipe
from run_folder import RunFolder
from trainer import Trainer


@pytest.fixture
def train(flux, photos):
    def run(out, *flags):
        data = ["--data", photos, "--depth-scale", 0.001]
        pretrain.main([str(flag) for flag in ("--base", flux, *data, "--height", 16, "--out", out, *flags)])

    return run


@pytest.fixture
def no_previews(monkeypatch):
    monkeypatch.setattr("model.Canvas360.generate", lambda *_: torch.zeros(1, 3, 2, 4))


def weights(run):
    return load_file(Path(run, "adapter.safetensors"))


def test_a_base_given_by_path_gets_appendix_c(train, flux, monkeypatch):
    guidances, trainers, forward, loop = [], [], FluxDiT.forward, Trainer.train

    def spy(self, x, ids, t, guidance, text, pooled):
        guidances.append((self.training, *guidance.tolist(), text.shape[1]))
        return forward(self, x, ids, t, guidance, text, pooled)

    monkeypatch.setattr(FluxDiT, "forward", spy)
    monkeypatch.setattr(Trainer, "train", lambda self, *args: trainers.append(self) or loop(self, *args))
    train("run")

    # 25 epochs of 3 rows, one sample a pass and three passes a step, at guidance 1.0 with 512 text tokens.
    assert [row for row in guidances if row[0]] == [(True, 1.0, 512)] * 75
    assert guidances[-1] == (False, 3.0, 512)  # the preview
    log = read_log("run")
    assert [row["lr"] for row in log[1:]] == pytest.approx([0.4e-5, 0.8e-5] + [1e-5] * 23)  # 10% warm-up
    assert {"loss", "rgb_loss", "depth_loss", "sim_loss", "val_loss"} <= log[-1].keys()
    assert log[0].keys() == {"step", "val_loss"}

    (optimizer,) = trainers[0].optimizers
    assert type(optimizer) is torch.optim.AdamW
    assert [optimizer.defaults[key] for key in ("betas", "eps", "weight_decay")] == [(0.9, 0.999), 1e-6, 0]
    layer = trainers[0].model.x_embedder
    assert (len(layer.a), layer.scale, layer.dropout.p) == (64, 1, 0.1)
    assert all(name.endswith((".a", ".b")) for name in trainers[0].weights)

    adapter = read_adapter(Path("run/adapter.safetensors"))
    assert (adapter.base, adapter.stage) == (str(flux), 1)
    assert adapter.layout == Layout(16, "velocity", (0, 1), "This is a panorama.")
    assert len(adapter.factors) == 2 * 8 + 3 * 3 + 2
    assert Path("run/previews/000025.png").exists()


def test_the_defaults_that_a_cpu_test_overrides_are_the_papers_too():
    assert (Recipe.height, Recipe.precision, Recipe().steps(rows=2400, ranks=8)) == (1024, "fp16", 25 * 100)


def test_each_part_can_be_switched_off(train, no_previews):
    train("plain", "--max-steps", 1, "--no-depth", "--padding", "none")
    train("depth", "--max-steps", 1, "--depth-offset", 0, "--sim-weight", 0)
    assert read_adapter(Path("plain/adapter.safetensors")).layout == Layout(16, "none", (0,), Recipe.prefix)
    assert read_adapter(Path("depth/adapter.safetensors")).layout.offsets == (0, 0)
    row = read_log("depth")[-1]
    assert row["loss"] == pytest.approx(row["rgb_loss"] + row["depth_loss"])
    assert "depth_loss" not in read_log("plain")[-1]


def test_stopped_and_crashed_runs_resume_to_the_same_bits(train, no_previews, monkeypatch):
    flags = ("--max-steps", 6, "--save-every", 3, "--lr", 0.01, "--grad-accum", 1)
    train("whole", *flags)
    step, events = Trainer.step, {2: lambda: signal.raise_signal(signal.SIGTERM), 5: lambda: 1 / 0}

    def eventful(self, number, lr):
        events.pop(number, lambda: None)()
        return step(self, number, lr)

    monkeypatch.setattr(Trainer, "step", eventful)
    with pytest.raises(SystemExit, match="saved at step 2"):
        train("broken", *flags)
    with pytest.raises(ZeroDivisionError):
        train("broken", *flags)
    train("broken", *flags)
    torch.testing.assert_close(weights("broken"), weights("whole"), rtol=0, atol=0)
    assert read_log("broken") == read_log("whole")
    assert read_log("whole")[-1]["val_loss"] < read_log("whole")[0]["val_loss"]


def test_earlier_work_is_never_overwritten(train, no_previews, photos):
    train("run", "--max-steps", 1, "--lr", 0.01)
    first = {name: tensor.clone() for name, tensor in weights("run").items()}
    train("run", "--max-steps", 1, "--lr", 0.01)
    with pytest.raises(SystemExit, match="lr was 0.01, is now 0.5"):
        train("run", "--max-steps", 1, "--lr", 0.5)

    train("next", "--max-steps", 1, "--lora", "run")  # starts where the other ended
    assert read_log("next")[0]["val_loss"] == pytest.approx(read_log("run")[-1]["val_loss"])

    (photos / "metadata.jsonl").write_text((photos / "metadata.jsonl").read_text().replace("lawn", "field"))
    with pytest.raises(SystemExit, match="data was"):
        train("run", "--max-steps", 1, "--lr", 0.01)
    Path("run/state.pt").unlink()
    with pytest.raises(SystemExit, match="no run to resume"):
        train("run", "--max-steps", 1, "--lr", 0.01)
    torch.testing.assert_close(weights("run"), first, rtol=0, atol=0)


def test_two_ranks_train_as_one_with_twice_the_batch(flux_copy, photos):
    recipe = {"height": 16, "dropout": 0, "lr": 0.01, "eps": 0.01, "grad_accum": 2, "val_samples": 3}
    (flux_copy / "canvas360.json").write_text(json.dumps({"text_length": 8, "recipe": recipe}))
    flags = [
        "--base",
        str(flux_copy),
        "--data",
        str(photos),
        "--depth-scale",
        "0.001",
        "--max-steps",
        "3",
        "--device",
        "cpu",
    ]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
    ]
    subprocess.run(
        [*torchrun, ROOT / "pretrain.py", *flags, "--out", "two"], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    pretrain.main([*flags, "--out", "one", "--batch-size", "2"])
    torch.testing.assert_close(weights("two"), weights("one"), rtol=1e-3, atol=1e-6)
    for two, one in zip(read_log("two"), read_log("one"), strict=True):
        assert two == pytest.approx(one, rel=1e-3)


def test_fp16_follows_fp32(train, no_previews):
    for precision in ("fp32", "fp16"):
        train(precision, "--max-steps", 4, "--grad-accum", 1, "--precision", precision)
    half, full = read_log("fp16")[-1], read_log("fp32")[-1]
    assert [half["loss"], half["grad_norm"]] == pytest.approx([full["loss"], full["grad_norm"]], rel=0.02)


def test_a_loss_that_stays_nan_stops_the_run_and_spares_the_weights(tmp_path):
    model = torch.nn.Linear(1, 1)
    recipe = Recipe(precision="fp32", grad_accum=1, save_every=2)

    def losses(numbers):
        return {"loss": model.weight.sum() * (1 if numbers[0] < 2 else torch.nan)}

    with pytest.raises(InputError, match="not finite for 20 steps"):
        Trainer(model, losses, recipe, RunFolder(tmp_path / "run", {})).train(100, lambda: None, lambda step: None)
    assert torch.load("run/state.pt", weights_only=True)["weights"]["weight"].isfinite().all()
    assert "NaN" not in Path("run/log.jsonl").read_text()


def test_only_nano_trains_without_data(flux):
    with pytest.raises(SystemExit, match="needs --data"):
        pretrain.main(["--base", str(flux)])


@pytest.mark.parametrize("shape", [(20, 60), (60, 20)])
def test_muon_keeps_directions_and_evens_out_sizes(shape):
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    inner = u.T @ orthogonalise(u * torch.logspace(0, -2, 20) @ vh) @ vh.T
    assert torch.allclose(inner, inner.diag().diag(), atol=1e-3)
    assert 0.6 < inner.diag().min() <= inner.diag().max() < 1.25
