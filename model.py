"""Canvas360: how panoramas become FLUX's token sequence, and how a sample is generated (Sections 3.2 and 3.3).

Everything here works on token grids [B, M, H, W, D]: B samples of M images, each H x W tokens. A token is a
2x2 patch of the VAE's latents (`pack`), so it has D = 64 features and covers 16x16 pixels. Flattened, the
images follow one another, each row between its two ghosts. The DiT puts the text in front, at the id (0, 0, 0).

    stage 1 (Eq. 3)    text | noisy RGB     | noisy depth
    stage 2 (Eq. 8)    text | noisy target  | clean context
    T (Eq. 4, 9)       0      0               T_d or T_c

Read `velocity` first: training needs nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from canvas360.devices import autocast
from canvas360.errors import InputError
from canvas360.prompts import NAMES_A_SIDE
from canvas360.random_yaw import random_yaw
from flow import Schedule, Solver, Velocity, solve
from flux_dit import FluxDiT, pack, unpack
from padding import add_ghosts, column_ids, merge_ghosts
from rope import image_ids
from text import Text, TextEncoders
from vae import VAE

STEPS = 28  # of the solver (Appendix C)
VAE_VALUES = 2**24  # in one activation of a batch


@dataclass(frozen=True)
class Layout:
    """What an adapter was trained to expect. It travels in the adapter's file."""

    height: int  # in pixels
    padding: str = "velocity"
    offsets: tuple[int, ...] = (0,)  # T of each generated image: (0, T_d) with depth
    prefix: str = ""  # of every prompt
    context_offset: int | None = None  # T_c, in stage 2
    depth_gamma: float = 1.0  # depth is drawn as (metres / clipping distance) ** gamma
    turns: bool = True  # it was trained at every yaw, so sampling may turn it
    guidance: float | None = None  # for sampling, in place of the base's

    @property
    def stage(self) -> int:
        return 1 if self.context_offset is None else 2


class Canvas360(nn.Module):
    def __init__(
        self, dit: FluxDiT, vae: VAE, text: TextEncoders, schedule: Schedule, layout: Layout, guidance: float
    ) -> None:
        super().__init__()
        self.dit = dit
        self.vae = vae
        self.text = text
        self.schedule = schedule
        self.layout = layout
        self.guidance = guidance  # the default for sampling
        self.solver_times: list[float] = []  # of the sample in hand, so that offloading can work ahead

    def velocity(self, x_t: Tensor, t: Tensor, text: Text, guidance: float, context: Tensor | None = None) -> Tensor:
        """v_theta: [B, M, H, W, D] -> [B, M, H, W + 2, D], with a velocity for each ghost too."""
        _, images, height, width, _ = x_t.shape
        x = x_t
        offsets = self.layout.offsets
        if context is not None and self.layout.context_offset is not None:
            x = torch.cat([x_t, context], dim=1)
            offsets += (self.layout.context_offset,)
        x = add_ghosts(x, self.layout.padding)
        ids = image_ids(offsets, height, column_ids(width, self.layout.padding))  # Eq. 4, 9
        sequence = x.flatten(1, 3)  # Eq. 3, 8: [B, M * H * (W + 2), D]
        with autocast(self.device, self.dtype):
            v = self.dit(sequence, ids.to(self.device), t, torch.full_like(t, guidance), text.tokens, text.pooled)
        return v.unflatten(1, x.shape[1:4])[:, :images]  # the context's outputs are dropped

    def cfg_velocity(
        self, captions: Sequence[str], guidance: float, negative: str | None = None, context: Tensor | None = None
    ) -> Velocity:
        """The velocity that sampling follows, with Appendix C's classifier-free guidance."""
        text = self.encode_text(captions)
        distilled = self.dit.config.guidance_embeds and negative is None  # FLUX.1-dev takes the scale as an input
        if distilled or guidance == 1:
            return lambda x, t: self.velocity(x, t, text, guidance, context)
        negative_text = self.encode_text([negative or ""] * len(captions))

        def in_two_passes(x: Tensor, t: Tensor) -> Tensor:
            uncond = self.velocity(x, t, negative_text, 1.0, context)
            cond = self.velocity(x, t, text, 1.0, context)
            return uncond.lerp(cond, guidance)  # uncond + guidance (cond - uncond)

        return in_two_passes

    @torch.no_grad()
    def generate_batch(
        self,
        captions: Sequence[str],
        seeds: Sequence[int],
        steps: int = STEPS,
        guidance: float | None = None,
        negative: str | None = None,
        wrap_vae: bool = True,
        turn: bool = True,
        contexts: Tensor | None = None,
        solver: Solver = solve,
    ) -> Tensor:
        """Pictures [B, M, 3, height, 2 height] in -1..1: each panorama and, if the layout has it, its depth.

        Stage 2 needs `contexts` [B, 3, height, 2 height]. A sample depends on its own caption, seed and context alone.
        """
        if (contexts is None) != (self.layout.stage == 1):
            raise InputError("a stage-2 adapter needs a picture to start from, and no other adapter takes one")
        context = None if contexts is None else pack(self.encode(contexts, wrap_vae))[:, None]
        guidance = self.guidance if guidance is None else guidance
        padded = self.cfg_velocity(captions, guidance, negative, context)

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            return merge_ghosts(padded(x, t), self.layout.padding)

        x1 = torch.stack([self.noise(torch.Generator().manual_seed(seed)) for seed in seeds])  # [B, M, H, W, D]
        yaw_seeds = [seed if turn and self.may_turn(text) else None for text, seed in zip(captions, seeds, strict=True)]
        times = self.times(steps)
        self.solver_times = times.tolist()
        x0 = solver(random_yaw(velocity, yaw_seeds), x1.to(self.device), times)
        if not x0.isfinite().all():
            raise InputError("the model's output is not finite. Try --precision bf16 or fp32, or a lower --guidance.")
        return self.decode(unpack(x0).flatten(0, 1), wrap_vae).unflatten(0, x0.shape[:2])

    def generate(
        self, caption: str, seed: int = 0, steps: int = STEPS, context: Tensor | None = None, **options: Any
    ) -> Tensor:
        """A batch of one: pictures [M, 3, height, 2 height]."""
        contexts = None if context is None else context[None]
        return self.generate_batch([caption], [seed], steps, contexts=contexts, **options)[0]

    def may_turn(self, caption: str) -> bool:
        """A context fixes the yaw, and so may the adapter, or a caption that names a side."""
        return self.layout.turns and self.layout.stage == 1 and not NAMES_A_SIDE.search(caption)

    def times(self, steps: int) -> Tensor:
        """The schedule's shift counts one image's tokens. Only DiT360's sampler counts the ghosts too."""
        rows = self.layout.height // (2 * self.vae.stride)
        columns = len(column_ids(2 * rows, "copy")) if self.layout.padding == "copy" else 2 * rows
        return self.schedule.times(steps, rows * columns)

    def noise(self, generator: torch.Generator) -> Tensor:
        """[M, H, W, D], drawn as diffusers draws it: on the CPU, in the latents' shape, RGB first."""
        height = self.layout.height // self.vae.stride
        shape = (self.vae.config.latent_channels, height, 2 * height)
        return pack(torch.stack([torch.randn(shape, generator=generator) for _ in self.layout.offsets]))

    def prompt(self, caption: str) -> str:
        """The caption behind the adapter's prefix, unless it already begins with it."""
        prefix = self.layout.prefix
        return caption if caption.startswith(prefix) else f"{prefix} {caption}".strip()

    def encode_text(self, captions: Sequence[str]) -> Text:
        return self.text([self.prompt(caption) for caption in captions])

    def encode(self, pictures: Tensor, wrap: bool = True) -> Tensor:
        """[M, 3, 16 H, 16 W] in -1..1 -> latents [M, 16, 2 H, 2 W]."""
        pictures = pictures.to(next(self.vae.parameters()), memory_format=torch.channels_last)
        return torch.cat([self.vae.encode(part, wrap) for part in pictures.split(self.vae_batch)]).float()

    def decode(self, latents: Tensor, wrap: bool = True) -> Tensor:
        latents = latents.to(next(self.vae.parameters()))
        return torch.cat([self.vae.decode(part, wrap) for part in latents.split(self.vae_batch)]).float().clamp(-1, 1)

    @property
    def vae_batch(self) -> int:
        """How many pictures the VAE takes at once: one, unless they are too small to keep a GPU busy."""
        return 1 if self.device.type == "cpu" else max(1, VAE_VALUES // self.vae.largest_activation(self.layout.height))

    @property
    def device(self) -> torch.device:
        return next(self.dit.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The type that the DiT computes in: that of its frozen weights."""
        return next(layer for layer in self.dit.modules() if isinstance(layer, nn.Linear)).weight.dtype
