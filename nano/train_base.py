"""Trains nano's DiT and text encoders together, from scratch: its stand-in for FLUX.1-dev.

Like FLUX, it sees one picture at a time, and no ghost columns. Unlike FLUX, it sees more than
ordinary views: also panoramas, and a few depth panoramas at T = 1. A model this small has too
little to transfer for an adapter to teach it those from nothing.
"""

import math
import random
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from checkpoint import open_base
from depth import depth_to_picture
from flow import Schedule, interpolate, shift_time
from flux_dit import DiTConfig, FluxDiT, Modulation, pack
from images import save_sheet
from losses import flow_loss
from model import Canvas360, Layout
from nano.render import render_panorama, render_view
from nano.save import save_base
from nano.tokenizer import make_tokenizer
from nano.world import Scene, describe, make_scene
from recipe import Recipe
from rope import image_ids
from run_folder import RunFolder
from seeds import generator_for, seed_for
from text import TextEncoders
from trainer import Trainer
from vae import VAE

TEXT_WIDTH = 64
CONFIG = DiTConfig(
    num_layers=1,
    num_single_layers=5,
    num_attention_heads=4,
    attention_head_dim=48,
    axes_dims_rope=(4, 22, 22),
    joint_attention_dim=TEXT_WIDTH,
    pooled_projection_dim=TEXT_WIDTH,
    guidance_embeds=False,
)
SCHEDULE = Schedule(use_dynamic_shifting=False, shift=3.0)
RECIPE = Recipe(
    height=128,
    t_shift=3.0,
    prompt_dropout=0.1,
    max_steps=5400,
    batch_size=28,
    grad_accum=1,
    lr=2e-3,
    betas=(0.9, 0.99),
    eps=1e-8,
    warmup=0.01,
    decay=0.6,
    muon=True,
    precision="fp32",
    save_every=300,
    val_samples=112,
)
KINDS = ("view", "view", "panorama", "panorama", "panorama", "panorama", "depth")  # of any seven samples in a row
WEIGHTS = {"view": 0.12, "panorama": 0.72, "depth": 0.16}  # of their losses: near their shares of the tokens


def new_base(vae: VAE, recipe: Recipe) -> Canvas360:
    tokenizer, settings = make_tokenizer(), open_base("nano")
    clip = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    t5 = T5Config(
        vocab_size=len(tokenizer),
        d_model=TEXT_WIDTH,
        d_kv=TEXT_WIDTH // 4,
        d_ff=2 * TEXT_WIDTH,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",
    )
    text = TextEncoders(CLIPTextModel(clip), tokenizer, T5EncoderModel(t5), tokenizer, settings.text_length)
    # Word order reaches T5 only through this bias. Each head starts out looking at one near neighbour (its
    # buckets 1, 2 are the words before; 17, 18 the words after), so that colours find their nouns early.
    bias = text.t5.get_parameter("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight")
    bias.data[[1, 2, 17, 18], [0, 1, 2, 3]] = 5.0

    dit = FluxDiT(CONFIG)
    for layer in [dit.proj_out, *(module.linear for module in dit.modules() if isinstance(module, Modulation))]:
        nn.init.zeros_(layer.weight)  # every block starts as the identity
        nn.init.zeros_(layer.bias)
    layout = Layout(recipe.height, "none", prefix=recipe.prefix)
    return Canvas360(dit, vae.requires_grad_(False), text, SCHEDULE, layout, settings.guidance or 1.0)


def draw(kind: str, scene: Scene, height: int, rng: random.Random) -> Tensor:
    """One picture [3, H, W] of the scene. A view faces one of its things, roughly."""
    if kind == "view":
        thing = rng.choice(scene.things) if scene.things else None
        yaw = math.degrees(math.atan2(thing.x, thing.z)) - scene.yaw if thing else 0
        fov, pitch = rng.uniform(105, 120), rng.uniform(-25, -10)
        return render_view(scene, height // 2, height * 5 // 8, fov, yaw + rng.uniform(-25, 25), pitch)[0]
    picture, metres = render_panorama(scene, height)
    return picture if kind == "panorama" else depth_to_picture(metres, scene.kind)


@torch.no_grad()
def encode_world(vae: VAE, kind: str, scenes: range, height: int) -> Tensor:
    """Latents [scenes, C, H/8, W/8]."""
    latents = []
    for seed in trange(scenes.start, scenes.stop, desc=f"encoding {kind}", disable=len(scenes) < 100):
        picture = draw(kind, make_scene(seed), height, random.Random(seed))
        latents.append(vae.encode(picture[None].contiguous(memory_format=torch.channels_last), wrap=kind != "view"))
    return torch.cat(latents)


def train_base(vae: VAE, recipe: Recipe, scenes: int, run: Path, out: Path) -> None:
    folder = RunFolder(run, asdict(recipe) | {"scenes": scenes})
    torch.manual_seed(recipe.seed)
    model = new_base(vae, recipe)
    # Validation samples have negative numbers, and scenes with negative seeds.
    counts = {"view": scenes, "panorama": scenes, "depth": scenes // 4 + 1}
    latents = {
        kind: encode_world(vae, kind, range(-recipe.val_samples, n), recipe.height) for kind, n in counts.items()
    }

    def example(kind: str, number: int) -> tuple[Tensor, str]:
        rng = random.Random(seed_for(recipe.seed, "example", number))
        seed = number if number < 0 else rng.randrange(counts[kind])
        latent = latents[kind][seed + recipe.val_samples]
        caption = "" if rng.random() < recipe.prompt_dropout else describe(make_scene(seed), rng)
        if kind == "view":
            return pack(latent), caption
        return pack(latent.roll(rng.randrange(latent.shape[-1]), -1)), model.prompt(caption)

    def losses(numbers: range) -> dict[str, Tensor]:
        kinds = [KINDS[number % len(KINDS)] for number in numbers]
        grids, prompts = zip(*map(example, kinds, numbers), strict=True)
        text, generator = model.text(list(prompts)), generator_for(recipe.seed, "noise", numbers[0])
        found = {"loss": torch.zeros(())}
        for kind in dict.fromkeys(kinds):  # the kinds differ in shape or in ids, so each has its own pass
            rows = [row for row in range(len(kinds)) if kinds[row] == kind]
            x0 = torch.stack([grids[row] for row in rows])  # [B, H, W, D]
            ids = image_ids([recipe.depth_offset if kind == "depth" else 0], x0.shape[1], torch.arange(x0.shape[2]))
            x0 = x0.flatten(1, 2)
            x1 = torch.randn(x0.shape, generator=generator)
            spread = (torch.arange(len(rows)) + torch.rand(len(rows), generator=generator)) / len(rows)
            t = shift_time(spread, recipe.t_shift)
            v = model.dit(interpolate(x0, x1, t), ids, t, torch.ones_like(t), text.tokens[rows], text.pooled[rows])
            found[f"{kind}_loss"] = flow_loss(v, x1 - x0)
            found["loss"] = found["loss"] + found[f"{kind}_loss"] * WEIGHTS[kind]
        return found

    def preview(step: int) -> None:
        pictures = [model.generate(describe(make_scene(-seed)), seed) for seed in range(1, 7)]
        save_sheet([torch.cat(pictures[:3]), torch.cat(pictures[3:])], run / "previews" / f"{step:06}.png")

    Trainer(model, losses, recipe, folder).train(recipe.steps(scenes, 1), lambda: save_base(model, out), preview)
