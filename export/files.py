"""The files that one sample is saved as."""

import itertools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from depth import picture_to_depth
from errors import InputError
from export.cube import cube_faces
from export.points import save_points
from export.viewer import save_viewer
from files.colour import to_srgb
from files.depth_files import save_depth
from files.gpano import panorama_xmp
from files.pictures import FORMATS, save_image
from images import to_tensor
from sphere import FACES

SAMPLES = Path("samples")
MAX_WIDTH = {"WEBP": 16383, "JPEG": 65500}


def unused_path(prompt: str, seed: int) -> Path:
    """A name that no earlier sample's picture, depth or exports have."""
    words = "-".join(re.findall(r"\w+", prompt.lower()))[:50].strip("-") or "panorama"
    stems = (f"{words}-seed{seed}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return SAMPLES / f"{next(stem for stem in stems if not any(SAMPLES.glob(f'{stem}.*')))}.png"


@dataclass(frozen=True)
class Extras:
    scene: str | None = None
    cube: bool = False
    points: bool = False
    viewer: str | None = None


def face_path(path: Path, face: str) -> Path:
    return path.with_suffix(f".{face}{path.suffix}")


def check_writable(path: Path, extras: Extras, width: int, inputs: list[Path]) -> None:
    if path.is_dir() or path.suffix.lower() not in FORMATS:
        raise InputError(f"--out {path} should be a file name that ends in one of {' '.join(FORMATS)}")
    if width > MAX_WIDTH.get(FORMATS[path.suffix.lower()], width):
        raise InputError(f"--out {path}: that format can't be {width} pixels wide. Use .png or .tif.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"can't write to {path.parent}: {error.strerror}") from error
    for picture in [path, *(face_path(path, face) for face in FACES if extras.cube)]:
        if picture.exists() and any(picture.samefile(source) for source in inputs):
            raise InputError(f"{picture} is an input, and would be replaced. Choose another --out.")


def save_sample(
    image: Image.Image,
    depth: Tensor | None,
    path: Path,
    settings: dict[str, Any],
    extras: Extras,
    pose: dict[str, str] | None = None,
) -> list[Path]:
    """`depth` is a picture [3, H, W], as the model draws it. The other files take their names from `path`."""
    written = [path]

    def also(other: Path) -> Path:
        written.append(other)
        return other

    save_image(image, path, panorama_xmp(*image.size, settings, pose))
    if depth is not None:
        save_depth(picture_to_depth(depth), also(path.with_suffix(".depth.png")), extras.scene)
        if extras.points:
            save_points(to_tensor(image), picture_to_depth(depth), extras.scene, also(path.with_suffix(".ply")))
    if extras.cube:
        for name, face in cube_faces(to_srgb(path, image)):
            save_image(face, also(face_path(path, name)))
    if extras.viewer:
        save_viewer(to_srgb(path, image), settings["prompt"], extras.viewer, also(path.with_suffix(".html")))
    return written
