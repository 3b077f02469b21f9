"""A FLUX with random weights and awkward sizes, built and saved by diffusers: the tests' independent answer."""

import json
import os
import shutil
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from PIL import Image
from safetensors.torch import load_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

import pretrain

ROOT = Path(__file__).parent.parent
ONE_THREAD = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)


def relative_error(ours, theirs):
    return float((ours - theirs).detach().norm() / theirs.detach().norm())


def psnr(a, b):
    error = np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-12))


def read_log(run):
    return [json.loads(line) for line in Path(run, "log.jsonl").read_text().splitlines()]


def weights(run):
    return {name: tensor.clone() for name, tensor in load_file(Path(run, "adapter.safetensors")).items()}


def jiggle(model):
    """Norm weights start as ones and biases as zeros, which would hide mix-ups among them."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def their_dit(guidance=True):
    return jiggle(
        FluxTransformer2DModel(
            in_channels=20,
            num_layers=2,
            num_single_layers=3,
            num_attention_heads=3,
            attention_head_dim=14,
            axes_dims_rope=(2, 8, 4),
            joint_attention_dim=22,
            pooled_projection_dim=18,
            guidance_embeds=guidance,
        )
    )


def their_vae(**changes):
    config = {
        "block_out_channels": (6, 12, 9),
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
        "layers_per_block": 2,
        "latent_channels": 5,
        "norm_num_groups": 3,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
        "scaling_factor": 0.7,
        "shift_factor": 0.2,
    }
    return jiggle(AutoencoderKL(**config | changes))


def their_pipeline(guidance=True, dynamic=True):
    letters = string.ascii_lowercase + ".,"
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    t5_pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -1.0) for piece in "▁T" + letters)]
    clip = CLIPTextConfig(  # eos_token_id=2, as in FLUX, pools at the largest token number
        vocab_size=len(pieces), hidden_size=18, intermediate_size=26, num_hidden_layers=2, num_attention_heads=3,
        bos_token_id=0, eos_token_id=2,
    )  # fmt: skip
    t5 = T5Config(vocab_size=40, d_model=22, d_kv=5, d_ff=30, num_layers=2, num_heads=3, feed_forward_proj="gated-gelu")
    pipeline = FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0, use_dynamic_shifting=dynamic),
        vae=their_vae(),
        text_encoder=CLIPTextModel(clip).eval(),
        tokenizer=CLIPTokenizer({piece: i for i, piece in enumerate(pieces)}, [], model_max_length=77),
        text_encoder_2=T5EncoderModel(t5).eval(),
        tokenizer_2=T5Tokenizer(t5_pieces, extra_ids=0, model_max_length=512),
        transformer=their_dit(guidance),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="session")
def flux(tmp_path_factory):
    """The folder of a guidance-embedded FLUX, in shards. A token is 8 pixels."""
    torch.manual_seed(1)
    folder = tmp_path_factory.mktemp("flux")
    their_pipeline().save_pretrained(folder, max_shard_size="200KB")
    return folder


@pytest.fixture
def flux_copy(flux, tmp_path):
    return shutil.copytree(flux, tmp_path / "copy")


def write_panorama(path, seed=0, height=32, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 8, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((2 * height, height), Image.Resampling.BICUBIC)
    image.save(path, **options)
    return image


@pytest.fixture
def photos(tmp_path):
    """Three captioned panoramas, with depth in millimetres."""
    folder = tmp_path / "photos"
    folder.mkdir()
    rows = []
    for i, caption in enumerate(["a red room", "a lawn", "a night sky"]):
        write_panorama(folder / f"{i}.png", i)
        depth = np.linspace(1000, 3000 * (i + 1), 32 * 64).reshape(32, 64).astype(np.uint16)
        Image.fromarray(depth).save(folder / f"{i}.depth.png")
        rows.append(
            {"file_name": f"{i}.png", "caption": caption, "scene": "indoor", "depth_file_name": f"{i}.depth.png"}
        )
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def train(flux, photos):
    def run(out, *flags):
        data = ["--data", photos, "--depth-scale", 0.001]
        pretrain.main([str(flag) for flag in ("--base", flux, *data, "--height", 16, "--out", out, *flags)])

    return run


@pytest.fixture
def no_previews(monkeypatch):
    monkeypatch.setattr("model.Canvas360.generate", lambda *_: torch.zeros(1, 3, 2, 4))


@pytest.fixture
def brisk(flux_copy):
    """The same FLUX, with a short text and a recipe that moves its weights within a few steps."""
    recipe = {"height": 16, "rank": 4, "lr": 0.01, "eps": 0.01, "grad_accum": 2, "val_samples": 3, "previews": 0}

    def base(**changes):
        (flux_copy / "canvas360.json").write_text(json.dumps({"text_length": 8, "recipe": recipe | changes}))
        return str(flux_copy)

    return base


def torchrun(ranks, *command, nodes=("--standalone",)):
    launcher = [sys.executable, "-m", "torch.distributed.run", *nodes, "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc_per_node={ranks}", *map(str, command)]
    return subprocess.Popen(command, env=os.environ | ONE_THREAD, stderr=subprocess.PIPE, text=True)


def finish(process):
    errors = process.communicate(timeout=240)[1]
    return process.returncode, errors
