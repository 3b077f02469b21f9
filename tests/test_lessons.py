"""How nano's bundled adapters are trained: what they are shown, and the short cuts."""

import math
import random

import pytest
import torch
from torch import nn

from canvas360.loading import load_model
from flux_dit import FluxDiT, pack
from nano.build import widened
from nano.counting import read_picture
from nano.descriptions import Description, Named, Request
from nano.lessons import FIRST_TASK, Pairs, Panoramas, placed_scene, what_matters
from nano.placing import placed
from nano.reading import FACTS, WORDS, fact_logits, read_alone, true_facts
from nano.render import render_panorama
from nano.tasks import Task, make_task
from nano.train_adapter import BAND, add_updates, for_bands
from nano.unseen import is_countable
from nano.world import COLOURS


def test_objects_with_no_side_stand_in_view():
    ball, box = Named("ball", "red"), Named("box", "blue")

    def sides(*things):
        return [thing.side for thing in placed(things)]

    assert sides(ball) == ["front"]
    assert sides(ball, box) == sides(box, ball)[::-1] == ["front right", "front left"]
    assert sides(ball, ball) == ["front left", "front right"]
    assert sides(ball._replace(side="front"), box) == ["front", "right"]


def test_the_judge_finds_a_lessons_objects_on_their_named_sides():
    scenes = [placed_scene(row) for row in range(30)]
    sided = [(scene, named) for scene, named in scenes if is_countable(scene) and any(x.side for x in named)]
    assert len(sided) >= 4
    for scene, named in sided:
        assert read_picture(render_panorama(scene, 128)[0]).is_exactly(Description(None, named))


def test_an_addition_is_turned_to_its_side_and_weighted_there(tmp_path, monkeypatch):
    additions = [task for task in map(make_task, range(FIRST_TASK, FIRST_TASK + 20)) if task.name == "add"]
    monkeypatch.setattr("nano.lessons.make_task", lambda seed, shares: additions[seed - FIRST_TASK])
    pairs = Pairs(load_model(stage=2), len(additions), tmp_path / "latents.safetensors")
    yaws = {"left": [-90], "right": [90], "front": [0], "behind": [180], None: [0, 180]}
    for seed in range(40):
        lesson = pairs.draw(random.Random(seed), validating=False, band=True)
        column = int((lesson.tokens[0] - lesson.tokens[1]).square().sum((0, 2)).argmax())  # of 16
        allowed = yaws[lesson.asked.said.things[0].side]
        assert any(math.cos(math.radians(column * 22.5 - 169 - yaw)) > 0.8 for yaw in allowed)
        assert lesson.weights[:, column].min() == 1


def test_a_hole_counts_for_more_than_what_is_copied():
    model = load_model(stage=2)
    picture = render_panorama(placed_scene(0)[0], 128)[0]
    with_hole = picture.clone()
    with_hole[:, 32:80, 64:128] = -1
    found = what_matters(Task("inpaint", None, None), 0, pack(model.encode(torch.stack([picture, with_hole]))))
    assert found[2:5, 4:8].all()
    assert not found[:, 10:].any()


def test_an_unnamed_wall_or_floor_never_has_an_objects_colour(tmp_path):
    panoramas = Panoramas(load_model(), 1, tmp_path / "latents.safetensors")
    rng = random.Random(0)
    unnamed = []
    for scene, named in map(placed_scene, range(2000)):
        said = panoramas.words(scene, named, rng)[0].said
        if said.place == "room":
            colours = [getattr(scene.place, part) for part in ("walls", "floor") if not getattr(said, part)]
            assert not {thing.colour for thing in scene.things}.intersection(colours)
            unnamed += colours
    assert set(unnamed) == set(COLOURS)


def test_a_wider_adapter_starts_as_the_same_update():
    a, b = torch.randn(2, 5), torch.randn(3, 2)
    wide_a, wide_b = widened({"layer": (a, b)}, 4)["layer"]
    assert torch.linalg.matrix_rank(wide_a) == 4
    torch.testing.assert_close(wide_b @ wide_a, b @ a)


def test_a_fact_needs_all_its_words_in_one_token():
    text = -torch.ones(1, 2, 192)
    for token, words in enumerate([("new", "red", "ball"), ("walls", "blue")]):
        text[0, token, [WORDS.index(word) for word in words]] = 5
    asked = Request(Description(None, (Named("ball", "red"),), walls="blue"))
    for stated in ((fact_logits(text)[0] > 0).tolist(), true_facts(asked)):
        found = {fact for fact, is_stated in zip(FACTS, stated, strict=True) if is_stated}
        assert found == {("new", "ball"), ("new", "ball", "red"), ("walls", "blue")}


def test_reading_alone_is_the_dit_with_no_picture():
    model = load_model()
    text = model.encode_text(["a lawn"])
    t = torch.tensor([0.7])
    seen = []
    with model.dit.transformer_blocks[0].register_forward_hook(lambda _, __, out: seen.append(out[0])):
        model.dit(torch.zeros(1, 0, 64), torch.zeros(0, 3), t, t, *text)
    torch.testing.assert_close(read_alone(model.dit, text, t), seen[0])


def test_a_band_has_the_ids_of_its_rows(monkeypatch):
    model = load_model()
    monkeypatch.setattr(FluxDiT, "forward", lambda self, x, ids, *others: ids[None])
    x = torch.zeros(1, 2, 8, 16, 64)
    inputs = torch.ones(1), model.encode_text([""]), 1.0
    assert torch.equal(for_bands(model, 2).velocity(x[:, :, BAND], *inputs), model.velocity(x, *inputs)[:, :, BAND])


def test_a_merged_update_trains_the_factors_that_it_returns():
    network = nn.Sequential(nn.Linear(1, 1, bias=False)).requires_grad_(False)
    network[0].weight.fill_(1)
    a, b = add_updates(network, {"0": (torch.tensor([[2.0]]), torch.tensor([[3.0]]))})["0"]
    y = network(torch.ones(1))
    y.backward()
    torch.optim.SGD(network.parameters(), lr=0.1).step()
    assert [y.item(), a.item(), b.item()] == pytest.approx([7, 1.7, 2.8])
