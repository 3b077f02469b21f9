"""`Pipeline` as a program meets it, and the files that it may and may not replace."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, psnr, write_panorama
from diffusers import DPMSolverMultistepScheduler
from PIL import Image

import generate
import sample
from canvas360 import InputError, Pipeline
from canvas360.adapters import write_adapter
from canvas360.canvas import open_canvas
from canvas360.gpano import read_xmp
from canvas360.held_tokens import holding
from canvas360.images import to_image
from canvas360.loading import load_model
from canvas360.storage import locked
from canvas360.tasks import repaint
from flow import solve
from model import Layout


@pytest.fixture(scope="module")
def nano():
    return Pipeline(steps=1, device="cpu")


@pytest.fixture(scope="module")
def room(nano):
    return nano("a room", seed=1)


@pytest.fixture(scope="module")
def restyled(room):
    return Pipeline("style", steps=1, device="cpu")("sepia", image=room.image)


def files():
    return {path.name: path.read_bytes() for path in Path().glob("*.*") if path.is_file()}


def recorded(path):
    return json.loads(read_xmp(path, Image.open(path))["Canvas360:Settings"])


def test_python_writes_the_commands_files(room):
    sample.main(["--prompt", "a room", "--seed", "1", "--steps", "1", "--out", "a.png", "--viewer", "--points"])
    by_command = files()
    for name in by_command:
        Path(name).unlink()
    room.save("a.png", viewer=True, points=True)
    assert files() == by_command and len(by_command) == 4
    assert room.image.size == room.depth.shape[::-1] == (256, 128)


@pytest.mark.parametrize("page", ["README.md", "docs/sampling.md", "docs/tasks.md"])
def test_the_docs_examples_run(page, room, monkeypatch):
    monkeypatch.setattr("model.Canvas360.times", lambda self, steps: torch.tensor([1.0, 0.0]))
    room.save("room.png")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    for example in examples:
        exec(example, {})
    assert examples and len(files()) > 2


def test_the_first_releases_examples_still_run(room):
    room.save("room.png")
    pictures = load_model().generate("a lawn at night with a white ball", seed=1, steps=1)
    assert to_image(pictures[0]).size == (256, 128)
    model = load_model(stage=2)
    canvas = open_canvas("inpaint", Path("room.png"), model.layout.height, nadir=30)
    assert repaint(model, canvas, "the floor", seed=1, steps=1).size == (256, 128)


def test_importing_is_quick_and_leaves_pillows_limits_alone():
    code = (
        "import sys, canvas360; assert 'torch' not in sys.modules;"
        "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS; from canvas360 import Pipeline;"
        "assert Image.MAX_IMAGE_PIXELS == limit and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"padding": "Velocity"}, "--padding should be one of"),
        ({"precision": torch.float64}, "--precision should be one of"),
        ({"task": "paint"}, "--task should be one of"),
        ({"steps": 2.5}, "--steps must be a whole number"),
        ({"solver": "heun"}, "--solver should be one of"),
        ({"lora_scale": [1, 2]}, "one number for each adapter"),
    ],
)
def test_keywords_get_the_flags_checks(keywords, message):
    with pytest.raises(InputError, match=message):
        Pipeline(**keywords)


def test_a_precision_may_be_a_dtype(flux):
    assert Pipeline(base=flux, precision=torch.bfloat16).model.dtype == torch.bfloat16


def test_the_second_order_solver_comes_closer_in_the_same_steps(flux):
    pipeline = Pipeline(base=flux, height=16, turn=False)
    converged = pipeline("a", steps=32, solver="dpm-solver").image
    euler, second = (pipeline("a", steps=8, solver=solver).image for solver in ("euler", "dpm-solver"))
    assert psnr(second, converged) > psnr(euler, converged) + 3


def test_half_an_emoji_is_left_out(nano, room):
    halved = nano("a room\ud83d", seed=1)
    halved.save("a.png", viewer=True)
    assert halved.image == room.image


def test_settings_record_what_ran(flux, restyled):
    pipeline = Pipeline(base=flux, height=16)
    pipeline("a ball", steps=1).save("a.png")
    restyled.save("b.png")
    pipeline("a ball on the left", steps=1).save("c.png")
    assert [recorded(name)["turn"] for name in ("a.png", "b.png", "c.png")] == [True, False, False]
    assert [recorded("a.png")[key] for key in ("solver", "precision", "padding")] == ["euler", "fp32", "velocity"]


@pytest.mark.parametrize(("trained", "expected"), [({}, [True, 4]), ({"turns": False, "guidance": 2.5}, [False, 2.5])])
def test_an_adapter_may_fix_its_yaw_and_its_guidance(trained, expected):
    factors = {"x_embedder": (torch.zeros(2, 64), torch.zeros(192, 2))}
    write_adapter(Path("a.safetensors"), factors, "nano", Layout(16, **trained))
    Pipeline(lora="a.safetensors")("a room", steps=1).save("a.png")
    assert [recorded("a.png")[key] for key in ("turn", "guidance")] == expected


@pytest.mark.parametrize("padding", ["copy", "none"])
def test_typing_an_adapters_own_padding_changes_nothing(flux, padding):
    factors = {"x_embedder": (torch.randn(2, 20), torch.randn(42, 2))}
    write_adapter(Path("a.safetensors"), factors, str(flux), Layout(16, padding))
    plain, typed = (Pipeline(base=flux, lora="a.safetensors", padding=flag, steps=2) for flag in (None, padding))
    assert plain("a").image == typed("a").image


@pytest.mark.parametrize("name", ["F.png", "F.html", "F.depth.png", "F.ply", "F.up.png"])
def test_a_file_that_we_did_not_write_is_never_replaced(name):
    write_panorama(name, format="PNG")
    before = files()
    with pytest.raises(SystemExit, match=f"{name} is not.* one of our results"):
        sample.main(["--prompt", "a", "--out", "F.png", "--viewer", "--points", "--cube"])
    assert files() == before


def test_a_new_sample_takes_away_the_old_ones_side_files_and_no_others(room, restyled):
    Path("F.png").touch()
    room.save("F.png", viewer=True, cube=True)
    Path("F.ply").write_text("mine")
    Path("F.png").unlink()
    room.save("F.png", viewer=True, cube=True)
    restyled.save("F.png")
    assert set(files()) == {"F.png", "F.ply"}


def test_a_jpeg_does_not_take_a_pngs_depth(room, restyled):
    room.save("r.png")
    before = files()
    with pytest.raises(InputError, match="r.depth.png belongs to r.png"):
        room.save("r.jpg")
    restyled.save("r.jpg")
    assert files().items() > before.items()


def test_the_second_order_solver_is_diffusers_dpm_solver():
    theirs = DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    theirs.set_timesteps(16)

    def velocity(x, t):
        return (3 * x * t).sin() + x

    x = noise = torch.randn(1, 50)
    for step, t in zip(theirs.timesteps, theirs.sigmas, strict=False):
        x = theirs.step(velocity(x, t), step, x).prev_sample
    torch.testing.assert_close(solve(velocity, noise, theirs.sigmas, order=2), x, atol=1e-4, rtol=1e-4)


def test_a_first_time_that_rounds_to_over_1_is_harmless():
    x = solve(lambda x, t: torch.ones_like(x), torch.ones(1), torch.tensor([1 + 2e-7, 0.9, 0.5, 0]), order=2)
    assert x.item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("order", [1, 2])
def test_held_tokens_follow_equation_1_and_the_others_the_model(order):
    x0, noise, held = torch.tensor([[2.0, 9.0]]), torch.randn(1, 2), torch.tensor([True, False])

    def velocity(x, t):
        assert torch.allclose(x[:, 0], (1 - t) * 2 + t * noise[:, 0], atol=1e-5)  # what the model is shown
        return torch.ones_like(x)

    x = holding(partial(solve, order=order), x0, held)(velocity, noise, torch.tensor([1, 0.9, 0.5, 0]))
    assert x[0].tolist() == pytest.approx([2, float(noise[0, 1]) - 1], abs=1e-5)


def test_a_stage_1_adapter_inpaints(room):
    pipeline = Pipeline("inpaint", lora=ROOT / "nano/weights/stage1.safetensors")
    changed = (np.asarray(pipeline(image=room.image, nadir=45, steps=1).image) != np.asarray(room.image)).any((1, 2))
    assert changed.tolist() == [False] * 96 + [True] * 32


def test_generate_counts_its_rows_and_its_cut_captions(photos, capsys):
    rows = photos / "metadata.jsonl"
    rows.write_text(rows.read_text().replace('"caption": "', '"caption": "' + "a ball and " * 20))
    generate.main(["--data", str(photos), "--limit", "2", "--steps", "1", "--out", "out"])
    said = capsys.readouterr().out
    assert "and left 1 rows beyond --limit" in said and "2 of 2 captions are cut short" in said


def test_generate_notices_another_precision_or_picture_and_a_second_writer(flux, photos):
    command = ["--base", str(flux), "--data", str(photos), "--height", "16", "--steps", "1", "--out", "out"]
    generate.main(command)
    with pytest.raises(SystemExit, match="precision was fp32"):
        generate.main([*command, "--precision", "bf16"])
    with locked(Path("out")), pytest.raises(SystemExit, match="another command is writing"):
        generate.main(command)
    write_panorama(photos / "1.png", seed=9)
    with pytest.raises(SystemExit, match="other settings .picture_checksum"):
        generate.main(command)
