"""Our DiT, VAE and schedule against diffusers', in fp32."""

import numpy as np
import pytest
import torch
from conftest import relative_error, their_dit, their_vae
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline
from diffusers.pipelines.flux.pipeline_flux import calculate_shift

from canvas360.bases import load_part, load_vae
from flow import Schedule, interpolate, solve
from flux_dit import FluxDiT, attend, pack, unpack


def dit_inputs():
    """x, ids, t, guidance, text, pooled."""
    ids = torch.randint(0, 130, (11, 3))
    return (
        torch.randn(2, 11, 20),
        ids,
        torch.rand(2),
        torch.tensor([1.0, 3.0]),
        torch.randn(2, 7, 22),
        torch.randn(2, 18),
    )


def call_theirs(dit, x, ids, t, guidance, text, pooled):
    guidance = guidance if dit.config.guidance_embeds else None
    return dit(x, text, pooled, t, ids.float(), torch.zeros(text.shape[1], 3), guidance).sample


@pytest.mark.parametrize(("guidance", "checkpointed"), [(True, False), (False, False), (True, True)])
def test_dit_output_and_gradients(tmp_path, guidance, checkpointed):
    theirs = their_dit(guidance)
    theirs.save_pretrained(tmp_path)
    ours = load_part(FluxDiT, tmp_path, [])
    ours.checkpointed = set(ours.blocks if checkpointed else [])
    inputs, direction = dit_inputs(), torch.randn(2, 11, 20)
    v, expected = ours(*inputs), call_theirs(theirs, *inputs)
    assert relative_error(v, expected) < 1e-4
    v.backward(direction)
    expected.backward(direction)
    for name, weight in theirs.named_parameters():
        assert relative_error(ours.get_parameter(name).grad, weight.grad) < 1e-4, name


@pytest.mark.parametrize(
    "changes", [{}, {"use_quant_conv": True, "use_post_quant_conv": True}, {"mid_block_add_attention": False}]
)
def test_vae_without_wrapping(tmp_path, changes):
    theirs = their_vae(**changes)
    theirs.save_pretrained(tmp_path / "vae")
    ours, x, z = load_vae(tmp_path), torch.randn(2, 3, 20, 28), torch.randn(2, 5, 5, 7)
    assert relative_error(ours.encode(x, wrap=False), (theirs.encode(x).latent_dist.mean - 0.2) * 0.7) < 1e-4
    assert relative_error(ours.decode(z, wrap=False), theirs.decode(z / 0.7 + 0.2).sample) < 1e-4


def test_rolling_a_latent_turns_the_panorama(flux):
    vae, x, z = load_vae(flux), torch.randn(1, 3, 16, 32), torch.randn(1, 5, 4, 8)
    assert relative_error(vae.encode(x.roll(12, -1)), vae.encode(x).roll(3, -1)) < 1e-4
    assert relative_error(vae.decode(z.roll(3, -1)), vae.decode(z).roll(12, -1)) < 1e-4
    assert relative_error(vae.decode(z.roll(3, -1), wrap=False), vae.decode(z, wrap=False).roll(12, -1)) > 0.05


def test_wrapping_is_what_diffusers_gives_far_from_the_edges_of_a_tiled_picture(tmp_path, monkeypatch):
    # Norms and attention see the whole picture, edges included, so they are taken out on both sides.
    theirs = their_vae(mid_block_add_attention=False)
    theirs.save_pretrained("vae")
    monkeypatch.setattr(torch.nn.GroupNorm, "forward", lambda self, x: x.clone())
    ours, x, z = load_vae(tmp_path), torch.randn(1, 3, 8, 96), torch.randn(1, 5, 2, 24)
    encoded = (theirs.encode(x.repeat(1, 1, 1, 3)).latent_dist.mean[..., 24:48] - 0.2) * 0.7
    assert relative_error(ours.encode(x), encoded) < 1e-4
    assert relative_error(ours.decode(z), theirs.decode(z.repeat(1, 1, 1, 3) / 0.7 + 0.2).sample[..., 96:192]) < 1e-4


@pytest.mark.parametrize(
    ("steps", "tokens", "dynamic"), [(28, 8192, True), (7, 50, True), (1, 256, True), (5, 128, False)]
)
def test_schedule(steps, tokens, dynamic):
    theirs = FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=dynamic)
    theirs.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=calculate_shift(tokens))
    assert relative_error(Schedule(dynamic).times(steps, tokens), theirs.sigmas) < 1e-6


def test_solver_carries_noise_to_a_known_gaussian():
    mean, std = 2.0, 0.5

    def exact_velocity(x, t):
        return (t - (1 - t) * std**2) / ((1 - t) ** 2 * std**2 + t**2) * (x - (1 - t) * mean) - mean

    noise = torch.randn(100)
    assert torch.allclose(solve(exact_velocity, noise, torch.linspace(1, 0, 1001)), mean + std * noise, atol=0.01)


@pytest.mark.parametrize("order", [1, 2])
def test_halving_the_steps_size_divides_the_error_by_two_to_the_order(order):
    """dx/dt = t x carries 1 at t = 0.9 to exp(-0.4) at 0.1. At 1 and 0, DPM-Solver++'s steps would be infinite."""
    grids = [0.1 + 0.8 * Schedule(False).times(steps, 0).double() for steps in (400, 800)]
    ends = [solve(lambda x, t: t * x, torch.ones(1).double(), times, order) for times in grids]
    exacts = [np.exp((times[-1] ** 2 - times[0] ** 2).item() / 2) for times in grids]
    coarse, fine = (float(end) - exact for end, exact in zip(ends, exacts, strict=True))
    assert coarse / fine == pytest.approx(2**order, rel=0.15)


def test_attention_in_slices_as_on_apples_gpus(monkeypatch):
    q, k, v = torch.randn(3, 1, 2, 1100, 8)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    assert relative_error(attend(q, k, v), (q @ k.mT / 8**0.5).softmax(-1) @ v) < 1e-5


def test_path_runs_from_data_to_noise():
    x = interpolate(torch.zeros(3, 2), torch.full((3, 2), 4.0), torch.tensor([0, 0.25, 1]))
    assert x.tolist() == [[0, 0], [1, 1], [4, 4]]


def test_packing():
    latents = torch.randn(2, 5, 6, 10)
    assert torch.equal(pack(latents).flatten(1, 2), FluxPipeline._pack_latents(latents, 2, 5, 6, 10))
    assert torch.equal(unpack(pack(latents)), latents)
