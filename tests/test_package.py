"""The wheel holds one package, and that package samples from anywhere."""

import os
import subprocess
import sys
import tomllib
import zipfile

from conftest import ROOT
from hatchling.builders.wheel import WheelBuilder
from PIL import Image


def test_the_wheel_samples_from_another_folder(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as files:
        assert {name.split("/")[0] for name in files.namelist() if ".dist-info" not in name} == {"canvas360"}
        files.extractall("site")
    for name in ("model", "data", "nano"):  # a user's own files, with names like ours
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    code = "import canvas360.nano.build, canvas360.metrics.seam; from canvas360.sample import main; main()"
    command = [sys.executable, "-c", code, "--prompt", "a lawn at noon", "--steps", "2", "--out", "a.png", "--viewer"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": "site"})
    assert Image.open("a.png").size == Image.open("a.depth.png").size == (256, 128)


def test_the_wheel_and_requirements_txt_ask_for_the_same():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert [*project["dependencies"], "pytest"] == (ROOT / "requirements.txt").read_text().split()
