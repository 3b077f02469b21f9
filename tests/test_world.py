"""The ray tracer against geometry worked out by hand, and the judge against the ray tracer."""

import math
import random
import re
from dataclasses import replace

import numpy as np
import py360convert
import pytest
import torch

from canvas360.depth import depth_to_picture, picture_to_depth
from canvas360.metrics.seam import seam_ratio
from canvas360.prompts import NAMES_A_SIDE, PANORAMA, is_local
from canvas360.sphere import panorama_rays, rotate
from nano.counting import read_picture
from nano.descriptions import full_description
from nano.panoramas import WorldPanoramas
from nano.render import render_panorama, render_view, silhouette, stand_things, trace
from nano.scenes import varied_scene
from nano.tasks import Task, WorldPairs, make_task, render_task
from nano.tokenizer import make_tokenizer
from nano.wording import HELD_OUT, HELD_OUT_EDITS
from nano.words import unknown_words
from nano.world import Room, Scene, SceneObject, describe, make_scene
from scripts.check_nano import check_judge, make_cases

ROOM = Room("red", "blue", (-3.0, 0.0, -2.5), (2.8, 3.5, 3.2), 0.0, 0.0)


def distance(scene, yaw, pitch):
    return float(trace(scene, rotate(torch.tensor([0.0, 0.0, 1.0])[:, None, None], yaw, pitch))[1])


def test_depth_is_radial():
    scene = Scene(ROOM, (), eye=1.4, yaw=0)
    found = [distance(scene, *angles) for angles in [(0, 0), (90, 0), (180, 0), (30, 0), (0, -90), (0, -45), (0, 90)]]
    assert found == pytest.approx([3.2, 2.8, 2.5, 3.2 / math.cos(math.pi / 6), 1.4, 1.4 * 2**0.5, 2.1], rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "height", "expected"),
    [("ball", 1.0, 1.5), ("pillar", 2.0, 1.5), ("cone", 2.0, 1.625), ("box", 1.0, 2 - 0.5**0.5)],
)
def test_things_are_where_they_stand(shape, height, expected):
    scene = Scene(ROOM, (SceneObject(shape, "green", 2.0, 0.0, 0.5, height, yaw=45),), eye=0.5, yaw=0)
    assert distance(scene, 90, 0) == pytest.approx(expected, rel=1e-4)


def test_panorama_pixels_look_along_their_centres():
    half = 0.5**0.5
    assert panorama_rays(2)[:, 0, 2].tolist() == pytest.approx([0.5, half, 0.5])  # 45° up and 45° right


@pytest.mark.parametrize(("yaw", "pitch"), [(40, -20), (180, 0), (-100, -85)])
def test_views_agree_with_py360convert(yaw, pitch):
    scene = make_scene(2)
    panorama = render_panorama(scene, 256)[0].permute(1, 2, 0).numpy()
    theirs = py360convert.e2p(panorama, (90, 90), yaw, pitch, (96, 96))
    assert np.abs(render_view(scene, 96, 96, 90, yaw, pitch)[0].permute(1, 2, 0).numpy() - theirs).mean() < 0.015


def test_captions():
    scene = Scene(ROOM, (SceneObject("ball", "green", 0, 2, 0.5, 1, 0),), 1.4, 0)
    assert describe(scene) == "a room with red walls, a blue floor and a green ball"
    shorter = {describe(scene, random.Random(seed)) for seed in range(500)}
    assert {"a room with red walls and a green ball", "a room with a blue floor"} <= shorter


def test_the_tokenizer_spells_anything_and_fits_every_caption():
    tokenizer = make_tokenizer()
    text = "zürich 夜 🌙 qx"
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text
    assert max(len(tokenizer(f"This is a panorama. {describe(make_scene(i))}").input_ids) for i in range(300)) <= 32


def test_things_stand_on_a_picture_as_the_ray_tracer_puts_them():
    for seed in (0, 8, 16, 24):
        scene = varied_scene(seed, things=2)
        found = stand_things(scene, *render_panorama(replace(scene, things=()), 64))
        for ours, traced in zip(found, render_panorama(scene, 64), strict=True):
            assert (ours / traced.abs().max() - traced / traced.abs().max()).abs().mean() < 1e-3


def test_the_judge_passes_true_scenes_and_fails_wrong_ones():
    found = check_judge(make_cases("sides", 12, first_seed=0), gamma=0.3)
    true = found["true scenes"]
    assert true["exactly right"] == true["obeys the side"] == 1
    assert true["objects in depth"] > 0.9
    assert true["in depth turned 45°"] == 0
    assert true["metres to the ground below"] == pytest.approx(1.375, abs=0.08)
    assert set(found["wrong scenes passed"].values()) == {0}


@pytest.mark.parametrize("colour", [ROOM.walls, ROOM.floor])
def test_the_judge_sees_an_extra_object_in_the_rooms_own_colours(colour):
    ball = SceneObject("ball", "green", 0, 1.5, 0.62, 1.24, 0)
    said = full_description(Scene(ROOM, (ball,), 1.4, 0))
    for things in [(ball,), (ball, replace(ball, colour=colour, z=-1.5))]:
        picture = render_panorama(Scene(ROOM, things, 1.4, 0), 128)[0]
        assert read_picture(picture).is_exactly(said) == (len(things) == 1)


def test_training_captions_fit_and_lack_the_held_out_words():
    tokenizer = make_tokenizer()
    captions = [f"{PANORAMA} {WorldPanoramas(500, 32, False).caption(i, i)}" for i in range(500)]
    captions += [WorldPairs(1000, 32).caption(i, i) for i in range(1000)]
    assert max(map(len, tokenizer(captions).input_ids)) <= 32
    text = " ".join(captions)
    for frame in (*HELD_OUT, *HELD_OUT_EDITS):
        pieces = [piece.strip(" ,") for piece in re.split(r"{\w+}", frame)]
        assert any(
            not re.search(rf"(?<!\w){piece}(?!\w)" if piece != ";" else piece, text) for piece in pieces if piece
        )


def test_a_caption_that_names_a_side_is_true_and_keeps_its_picture_from_turning():
    data = WorldPanoramas(300, 32, False)
    captions = {row: data.caption(row, row) for row in range(300) if len(varied_scene(row).things) == 1}
    on_the_left = [row for row, caption in captions.items() if "left" in caption]
    assert on_the_left
    for row in on_the_left:
        scene = varied_scene(row)
        columns = silhouette(scene, scene.things[0], 32).any(0).nonzero()
        assert 8 < columns.float().mean() < 24 and NAMES_A_SIDE.search(captions[row])


def test_an_edit_changes_its_object_alone_and_a_hole_is_black():
    data = WorldPairs(60, 32)
    for row in range(60):
        task = make_task(row)
        target, context = data.pictures(row, 0)
        change = (target - context).abs().amax(0)
        if things := set(task.before.things) ^ set(task.after.things):
            place = torch.stack([silhouette(task.after, thing, 32) for thing in things]).any(0)
            assert change[place].mean() > 5 * change[~place].mean()
        elif task.name in ("inpaint", "outpaint") and task.told:
            assert torch.equal(change > 0, (context == -1).all(0) & (target > -1).any(0))


def test_an_unnamed_thing_goes_if_a_hole_hides_it_and_stays_if_a_part_shows(monkeypatch):
    scene = varied_scene(0, things=1)
    (thing,) = scene.things
    outline = silhouette(scene, thing, 64)
    lowest_third = outline & (torch.arange(64)[:, None] > outline.nonzero()[:, 0].float().quantile(2 / 3))
    monkeypatch.setattr("nano.tasks.TEXTURED", 0)
    monkeypatch.setattr("nano.tasks.DARK", 0)
    for hole, expected in ((outline, replace(scene, things=())), (lowest_third, scene)):
        monkeypatch.setattr("nano.tasks.make_hole", lambda *_, hole=hole: hole)
        target, _ = render_task(Task("inpaint", scene, scene, told=False, hidden=thing), 0, 64)
        assert (target - render_panorama(expected, 64)[0])[:, outline].abs().mean() < 0.02


def test_the_documented_words_are_known():
    assert unknown_words("Please replace the two violet cubes on the left with a sphere, in a meadow at dusk") == []
    assert unknown_words("a big sofa") == ["big", "sofa"]


@pytest.mark.parametrize(
    "words", ["Delete the chair", "Please remove the chair", "take that lamp away", "Make the sofa red"]
)
def test_ways_to_ask_for_one_object_to_change(words):
    assert is_local("edit", words) and not is_local("style", words)


@pytest.mark.parametrize("words", ["make it night", "Turn this into a painting", "make the whole scene snowy"])
def test_ways_to_ask_for_the_whole_picture_to_change(words):
    assert not is_local("edit", words)


def test_depths_curve():
    picture = depth_to_picture(torch.tensor([[1.0, 25.0, 400.0]]), "outdoor", gamma=0.5)
    assert picture[0, 0].tolist() == pytest.approx([-0.8, 0, 1])
    assert picture_to_depth(picture, gamma=0.5)[0].tolist() == pytest.approx([0.01, 0.25, 1])


def test_seam_ratio_of_a_ramp_and_a_wave():
    assert seam_ratio(torch.arange(64.0).expand(1, 3, 2, 64)) == 63
    assert seam_ratio((torch.arange(64.0) - 32).abs().expand(1, 3, 2, 64)) == 1
