"""The ablations' measures read known pictures rightly, their switches switch, and the script runs from end to end."""

import json
import math
from concurrent.futures import Executor, Future
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from scipy import stats

from canvas360.adapters import read_adapter
from canvas360.bases import load_vae
from canvas360.loading import load_model
from flux_dit import unpack
from model import Layout
from nano import NANO
from nano.judge import best_fit
from nano.unseen import plain_rooms, true_pictures
from scripts import ablate
from scripts.ablation import base, data, runs
from scripts.ablation.controls import controls
from scripts.ablation.draw import draw
from scripts.ablation.floor_line import WORST, floor_error, floor_line
from scripts.ablation.measure import colour_names, measure_panoramas, object_overlap, seam_jump
from scripts.ablation.plan import Claim, Sampler, Sizes
from scripts.ablation.report import all_tables, claim_row
from scripts.ablation.verdict import gain

ROOMS = list(plain_rooms(4).values())


@torch.no_grad()
def test_each_measure_notices_its_own_fault():
    vae = load_vae(NANO)
    true_latents = vae.encode(true_pictures(ROOMS)[:, 0])
    true, wavy, cropped, dim, turned, shuffled = (
        measure_panoramas(pictures, ROOMS, vae, true_latents) for _, pictures in controls(ROOMS)
    )
    assert true["floor_error"] < 0.3 and true["depth_error"] < 0.4 and true["overlap"] > 0.8
    assert true["colours"] == 1 and true["dark"] == 0 and true["frechet"] < 0.01
    assert wavy["floor_error"] == pytest.approx(2 * 2 / math.pi, abs=0.3)  # the mean size of a sine
    assert cropped["seam"] > 2 * true["seam"] and cropped["seam_jump"] > 2 * true["seam_jump"]
    assert dim["dark"] == 1 and dim["frechet"] > 1
    assert turned["depth_error"] > 1.5
    assert shuffled["colours"] == 0 and shuffled["overlap"] < 0.3


def test_the_seam_jump_is_a_geometric_mean():
    stairs = (torch.arange(256) // 16 * 0.1).expand(3, 128, 256)  # 0.1 at each token, and 1.5 at the seam
    stripes = (torch.arange(256) // 16 % 2 * 1.0).expand(3, 128, 256)
    assert seam_jump(stripes[None]) == pytest.approx(1)
    assert seam_jump(torch.stack([stairs, stripes])) == pytest.approx(math.sqrt(15), rel=0.01)


def test_a_picture_with_no_room_gets_the_worst_floor_error():
    pictures = torch.stack([torch.zeros(3, 128, 256), torch.rand(3, 128, 256) * 2 - 1])
    assert floor_error(floor_line(colour_names(pictures))).tolist() == [WORST, WORST]


def test_a_second_copy_of_the_object_halves_its_overlap():
    picture = true_pictures(ROOMS[:1])[0, 0]
    sighting = best_fit(picture, ROOMS[0].things[0].colour)
    twice = torch.where(sighting.mask.roll(128, 1), picture.roll(128, 2), picture)
    overlaps = object_overlap(colour_names(torch.stack([picture, twice])), ROOMS[:1] * 2)
    assert overlaps.tolist() == pytest.approx([sighting.overlap, sighting.overlap / 2], abs=0.05)


def test_without_an_offset_nothing_tells_rgb_from_depth():
    """Whatever the weights: swapping the two images' noise swaps their velocities."""
    model = load_model()
    x = torch.randn(1, 2, 8, 16, 64)
    t = torch.tensor([0.9])
    for offset, symmetric in ((0, True), (1, False)):
        model.layout = replace(model.layout, offsets=(0, offset))
        v = model.cfg_velocity(["a room"], 1.0)
        assert torch.allclose(v(x.flip(1), t), v(x, t).flip(1), atol=1e-3) == symmetric


@pytest.fixture(scope="module")
def moved_by():
    """How far a sampler moves each of four token columns, when the DiT is a known velocity for each column."""
    model = load_model(height=32, device="cpu")
    model.guidance = 1.0
    model.decode = lambda latents, wrap: latents

    def moved_by(column_velocities, sampler, trained_padding="velocity"):
        def velocity(x, *_):
            assert len(column_velocities) == (4 if model.layout.padding == "none" else 6)
            return torch.tensor(column_velocities)[:, None].expand(*x.shape[:3], -1, x.shape[-1])

        model.layout = Layout(32, trained_padding)
        model.velocity = velocity
        noise = unpack(model.noise(torch.Generator().manual_seed(0)))
        return (noise - draw(model, sampler, ["a room"], [0], 28, None))[0, 0, 0, 0, ::2].tolist()

    return moved_by


def test_ghosts_are_averaged_with_their_twins_or_dropped(moved_by):
    velocities = [10.0, 1.0, 2.0, 3.0, 4.0, 21.0]
    assert moved_by(velocities, Sampler()) == pytest.approx([11, 2, 3, 7], abs=1e-4)
    assert moved_by(velocities, Sampler(average_ghosts=False)) == pytest.approx([1, 2, 3, 4], abs=1e-4)
    assert moved_by(velocities, Sampler(padding="velocity"), "none") == pytest.approx([11, 2, 3, 7], abs=1e-4)


def test_random_yaw_spreads_what_happens_at_the_edge_over_all_columns(moved_by):
    at_the_edge = [1.0, 0.0, 0.0, 0.0]
    assert moved_by(at_the_edge, Sampler(), "none") == pytest.approx(at_the_edge, abs=1e-4)
    turned = moved_by(at_the_edge, Sampler(turn=True), "none")
    assert sum(turned) == pytest.approx(1, abs=1e-4) and min(turned) > 0.05


@pytest.mark.parametrize("seeds", [2, 3, 6, 20])
def test_the_interval_is_the_paired_t_tests(seeds):
    treatment, control = torch.randn(2, seeds).tolist()
    expected = stats.ttest_rel(treatment, control).confidence_interval(0.95)
    assert gain(treatment, control, higher_is_better=True)[1:] == pytest.approx(tuple(expected), abs=1e-3)


def test_a_verdict_follows_the_interval_and_the_measures_direction():
    def row(measure, treatment):
        results = {"a": [{measure: x} for x in treatment], "b": [{measure: x} for x in (2.0, 5.0, 8.0)]}
        return claim_row(Claim("It helps", measure, "a", "b"), results)

    assert row("seam", [0.9, 4.0, 7.1])[1:] == ["**holds**", "Seam ratio", "5.00 → 4.00", "+1.00 (+0.75 to +1.25)"]
    assert row("psnr", [0.9, 4.0, 7.1])[1] == "**the opposite holds**"
    assert row("seam", [0.0, 4.0, 8.0])[1] == "**can't tell**: a gain over 3.48 is ruled out"


def test_the_page_shows_the_stored_figures():
    docs = Path(__file__).parents[1] / "docs"
    page = (docs / "ablations.md").read_text(encoding="utf-8")
    results = json.loads((docs / "ablations" / "figures.json").read_text(encoding="utf-8"))
    assert [title for title, rows in all_tables(results).items() if rows not in page] == []


class InThisProcess(Executor):
    def submit(self, work, *args):
        future = Future()
        future.set_result(work(*args))
        return future


def test_the_script_runs_and_resumes(monkeypatch):
    tiny = Sizes(views=2, base_steps=1, base_batch=2, rooms=2, steps=1, batch=1, samples=4, solver_steps=1)
    monkeypatch.setattr(ablate, "SIZES", tiny)
    monkeypatch.setattr(ablate, "worker_pool", lambda workers: InThisProcess())
    monkeypatch.setattr(base, "CONFIG", replace(base.CONFIG, num_single_layers=0, num_attention_heads=1))
    monkeypatch.setattr(runs, "controls", lambda rooms: [])
    data.open_rows.cache_clear()
    command = ["--out", "out", "--seeds", "1", "--plain"]
    ablate.main(command)

    adapters = {path.parent.name: read_adapter(path) for path in Path("out").rglob("adapter.safetensors")}
    assert {name: (each.layout.padding, each.layout.offsets, each.layout.stage) for name, each in adapters.items()} == {
        "none": ("none", (0,), 1),
        "copy": ("copy", (0,), 1),
        "velocity": ("velocity", (0,), 1),
        "depth": ("velocity", (0, 0), 1),
        "offset": ("velocity", (0, 1), 1),
        "full": ("velocity", (0, 1), 1),
        "from-stage-1": ("velocity", (0,), 2),
        "from-base": ("velocity", (0,), 2),
        "from-base-longer": ("velocity", (0,), 2),
    }
    settings = {name: json.loads(Path(f"out/seed0/{name}/run.json").read_text()) for name in adapters}
    assert [settings[name]["sim_weight"] for name in ("depth", "offset", "full")] == [0, 0, 0.1]
    assert settings["from-stage-1"]["lora"] == adapters["full"].fingerprint()
    assert settings["from-base"]["lora"] == "none"
    assert settings["from-base-longer"]["max_steps"] == 2

    report = Path("out/report.md").read_text(encoding="utf-8")
    assert "| Copied columns | " in report
    monkeypatch.setattr(InThisProcess, "submit", None)  # nothing is left to do
    ablate.main(command)
    assert Path("out/report.md").read_text(encoding="utf-8") == report
