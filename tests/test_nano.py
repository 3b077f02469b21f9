"""The bundled weights draw what they are told, and the commands that made them still run."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import read_log
from PIL import Image
from playwright.sync_api import sync_playwright

import sample
from canvas360.adapters import read_adapter
from canvas360.export import save_viewer
from canvas360.images import to_image, to_tensor
from canvas360.loading import load_model
from canvas360.sphere import panorama_rays, view_rays
from canvas360.tasks import repaint
from nano import NANO, build, train_base, train_vae
from nano.counting import read_picture
from nano.render import render_panorama
from nano.textures import make_texture
from nano.train_adapter import Mix
from nano.unseen import FIRST_SEED, plain_rooms
from nano.world import with_article
from scripts.check_nano import draw, judge, make_cases, round_trip
from scripts.check_tasks import ON_THE_WORLD, canvas_of, measure


def test_nano_draws_what_it_is_told_in_wordings_that_it_never_saw():
    model = load_model()
    cases = make_cases("sides", 8, FIRST_SEED)
    found = judge(cases, draw(model, cases, steps=10), model.layout.depth_gamma)
    assert min(found[name] for name in ("exactly right", "obeys the side", "objects in depth")) >= 0.5
    assert found["metres to the ground below"] == pytest.approx(1.375, rel=0.25)


@pytest.mark.parametrize("add", [False, True])
def test_nano_removes_and_adds_an_object(add):
    model = load_model(stage=2)
    right = 0
    for seed, room in plain_rooms(5).items():
        empty = replace(room, things=())
        name = room.things[0].name
        before, words = (empty, f"Add {with_article(name)}") if add else (room, f"Remove the {name}")
        result = repaint(model, canvas_of("edit", render_panorama(before, 128)[0]), words, seed)
        reading = read_picture(to_tensor(result))
        seen = [f"{thing.colour} {thing.shape}" for thing in reading.seen.things]
        right += seen == ([name] if add else []) and not reading.stray
    assert right >= 3


@pytest.mark.parametrize(
    ("task", "passes"),
    [
        ("inpaint", lambda found: found["dB in the hole"] > found["dB of a smooth fill"]),
        ("outpaint", lambda found: found["walls and floor continued"] > 0.5),
        ("style", lambda found: found["nearest to the requested style"] == 1),
    ],
)
def test_nano_does_each_task(task, passes):
    seeds = range(FIRST_SEED, FIRST_SEED + 3)
    assert passes(measure(load_model(stage=2), [ON_THE_WORLD[task](seed) for seed in seeds], seeds)[0])


def test_nanos_vae_beats_bicubic_on_unseen_textures():
    found = round_trip(load_model(), [make_texture(FIRST_SEED + i, 128) for i in range(8)])
    assert found["VAE"] > found["bicubic 4x"] + 1


def test_the_weights_stay_small():
    assert sum(path.stat().st_size for path in NANO.rglob("*")) < 30e6


@pytest.mark.parametrize(("asked", "rank"), [(6, 6), (2, 4)])
def test_widening_keeps_an_adapters_update(asked, rank):
    a, b = torch.randn(4, 8), torch.randn(5, 4)
    wide_a, wide_b = build.widened({"layer": (a, b)}, asked)["layer"]
    assert len(wide_a) == rank
    torch.testing.assert_close(wide_b @ wide_a, b @ a)


def test_building_nano_from_nothing(monkeypatch):
    for phase in (train_vae, train_base):
        monkeypatch.setattr(phase, "RECIPE", replace(phase.RECIPE, val_samples=7))
    phases = {name: phase._replace(lr=5e-4, mix=Mix(4, 1, 1)) for name, phase in build.PHASES.items()}
    monkeypatch.setattr(build, "PHASES", phases)
    for phase in ("vae", "base", *phases):
        start = ["--start", "runs/nano/weights/stage1.safetensors"] if phase == "stage2" else []
        build.main([phase, "--plain", "--scenes", "8", "--batch-size", "7", "--max-steps", "5", *start])
        log = read_log(f"runs/nano/{phase}")
        assert log[-1]["val_loss"] < log[0]["val_loss"], phase

    built = shutil.move("runs/nano/weights", "moved")
    assert {path.relative_to(built) for path in Path(built).rglob("*")} == {
        path.relative_to(NANO) for path in NANO.rglob("*")
    }
    assert read_adapter(Path(built, "stage1.safetensors")).base == "nano"
    sample.main(
        [
            "--base",
            built,
            "--lora",
            f"{built}/stage1.safetensors",
            "--prompt",
            "a lawn",
            "--steps",
            "2",
            "--out",
            "a.png",
        ]
    )
    assert Image.open("a.png").size == Image.open("a.depth.png").size == (256, 128)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_viewer_opens_wide_on_nanos_size_and_shows_the_depth(tmp_path):
    rays = panorama_rays(128)
    save_viewer(to_image(rays), "a", "front", tmp_path / "a.html", depth=(rays[0] / 2 + 0.5) ** 2)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 400, "height": 300}, offline=True)
        page.goto((tmp_path / "a.html").as_uri())
        wide = view_rays(300, 400, 140)
        for button, expected in {"Show depth": wide, "Show colour": wide[:1]}.items():
            page.get_by_text(button).wait_for()
            shot = to_tensor(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
            assert (shot - expected)[:, :180].abs().max() < 0.03  # above the caption
            page.get_by_text(button).click()
        browser.close()
