"""FLUX.1-dev at 1024x2048, traced on the meta device: what a card of each size holds, and what it copies."""

from contextlib import nullcontext

import pytest
import torch

from canvas360 import modulation_tables, offload
from canvas360.errors import InputError
from canvas360.placement import place_on_device
from flow import Schedule
from flux_dit import DiTConfig
from lora import new_factors
from model import Canvas360, Layout
from recipe import Recipe
from scripts.live_tensors import LiveTensors
from scripts.random_weights import empty_parts
from text import Text, TextEncoders

GB = 1e9
META = torch.device("meta")
TEXT = Text(torch.empty(1, 512, 4096, device=META), torch.empty(1, 768, device=META))


class Card(LiveTensors):
    uploaded = 0

    def upload(self, weights, device, dtype):
        self.uploaded += sum(weight.numel() for weight in weights) * dtype.itemsize
        return [weight.to(dtype, copy=True) for weight in weights]


def flash_attention(q, k, v):
    """The kernel that a GPU takes. The meta device's own choice would hold every score."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]


def linear_as_under_autocast(x, weight, bias=None, linear=torch.nn.functional.linear):
    return linear(x.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16())


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(offload, "upload", card.upload)
    monkeypatch.setattr(modulation_tables, "key_of", lambda values: (1.0,))  # meta tensors have no values
    monkeypatch.setattr("model.autocast", lambda *_: nullcontext())
    monkeypatch.setattr("torch.nn.functional.linear", linear_as_under_autocast)
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", flash_attention)
    monkeypatch.setattr("torch.nn.Module.to", lambda module, _: module._apply(torch.clone))
    return card


def flux_on(card, limit, recipe=None, height=1024):
    dit, vae, clip, t5 = empty_parts(DiTConfig())
    text = TextEncoders(clip, None, t5, None, 512)
    model = Canvas360(dit, vae, text, Schedule(), Layout(height, offsets=(0, 1)), 3).requires_grad_(False)
    with META:
        factors = new_factors(model, r"dit\.(" + Recipe.targets + ")", 64)
    with card:
        place_on_device(model, factors, META, torch.bfloat16, limit, recipe)
    return model


def one_pass(model):
    return model.velocity(torch.empty(1, 2, 64, 128, 64, device=META), torch.empty(1, device=META), TEXT, 3)


@pytest.mark.parametrize(("limit", "most_copied"), [(24, 0), (12, 12 * GB)])
def test_a_small_card_samples_and_decodes(card, limit, most_copied):
    model = flux_on(card, limit)
    with card, torch.no_grad():
        one_pass(model)
        card.uploaded = 0
        one_pass(model)
        copied = card.uploaded
        assert model.decode(torch.empty(1, 16, 128, 256, device=META)).shape == (1, 3, 1024, 2048)
    print(f"sampling within {limit} GB: {copied / GB:.1f} GB copied a step, and a peak of {card.peak / GB:.1f} GB")
    assert copied <= most_copied
    assert 0.7 * limit < card.peak / GB < limit


@pytest.mark.parametrize("limit", [24, 80])
def test_a_card_trains_within_its_memory(card, limit):
    model = flux_on(card, limit, Recipe(compile=False))
    with card:
        one_pass(model).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    print(f"training within {limit} GB: a peak of {card.peak / GB:.1f} GB")
    assert 0.7 * limit < card.peak / GB < limit


@pytest.mark.parametrize(("limit", "height"), [(8, 1024), (24, 2048)])
def test_what_could_not_be_decoded_is_refused_before_any_weight_is_copied(card, limit, height):
    with pytest.raises(InputError, match=f"a height of {height} takes .* Lower --height"):
        flux_on(card, limit, height=height)
    assert card.uploaded == 0
