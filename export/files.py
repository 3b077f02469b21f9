"""The files that one sample is saved as."""

import itertools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from depth import picture_to_depth
from depth_files import save_depth
from errors import InputError
from export.cube import cube_faces
from export.gpano import panorama_xmp
from export.points import save_points
from export.viewer import save_viewer
from images import FORMATS, save_picture

SAMPLES = Path("samples")


def unused_path(prompt: str, seed: int) -> Path:
    """A name that no earlier sample's picture, depth or exports have."""
    words = "-".join(re.findall(r"\w+", prompt.lower()))[:50].strip("-") or "panorama"
    stems = (f"{words}-seed{seed}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return SAMPLES / f"{next(stem for stem in stems if not any(SAMPLES.glob(f'{stem}.*')))}.png"


def check_writable(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() not in FORMATS:
        raise InputError(f"--out {path} should be a file name that ends in one of {' '.join(FORMATS)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"can't write to {path.parent}: {error.strerror}") from error


@dataclass(frozen=True)
class Extras:
    scene: str | None = None
    cube: bool = False
    points: bool = False
    viewer: str | None = None


def save_sample(pictures: Tensor, path: Path, settings: dict[str, Any], extras: Extras) -> list[Path]:
    """Saves what `Canvas360.generate` returned. The other files take their names from `path`."""
    written = [path]

    def beside(suffix: str) -> Path:
        written.append(path.with_suffix(suffix))
        return written[-1]

    rgb, *depth = pictures.cpu()
    save_picture(rgb, path, panorama_xmp(rgb.shape[2], rgb.shape[1], settings))
    if depth:
        save_depth(picture_to_depth(depth[0]), beside(".depth.png"), extras.scene)
    if extras.points:
        save_points(rgb, picture_to_depth(depth[0]), extras.scene, beside(".ply"))
    if extras.cube:
        for name, face in cube_faces(rgb).items():
            save_picture(face, beside(f".{name}{path.suffix}"))
    if extras.viewer:
        save_viewer(rgb, settings["prompt"], extras.viewer, beside(".html"))
    return written
