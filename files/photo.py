"""An ordinary photograph, put in its place on the sphere."""

import math
from pathlib import Path

import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import Tensor

from errors import InputError
from files.colour import to_srgb
from images import to_tensor
from sphere import Camera, project

DEFAULT_LENS = 26  # mm, as on 35 mm film: a phone's main camera
FILM_DIAGONAL = math.hypot(36, 24)


def field_of_view(path: Path, image: Image.Image) -> tuple[float, str]:
    """Horizontal degrees of the upright picture, and where they came from."""
    if max(image.size) > 1.99 * min(image.size):  # wider than any sensor
        raise InputError(
            f"{path} has sides of {image.width / image.height:.2f}:1 and no GPano crop, so it could be a panorama or a "
            "photo. Give --mask for a whole panorama, or --fov for a photo."
        )
    lens = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLengthIn35mmFilm)  # 0 means unknown
    source = f"from its EXIF, {lens} mm"
    if not isinstance(lens, int) or lens <= 0:
        lens, source = DEFAULT_LENS, f"assuming a phone's {DEFAULT_LENS} mm lens; set it with --fov"
    reach = FILM_DIAGONAL / 2 / lens * image.width / math.hypot(*image.size)
    return 2 * math.degrees(math.atan(reach)), source


def place_photo(path: Path, image: Image.Image, camera: Camera, height: int) -> tuple[Tensor, Tensor]:
    """A panorama [3, H, 2 H] with the photo in it, and its hole [H, 2 H]: the rest, and what was transparent."""
    # Shrunk until a pixel at its centre is as large as the panorama's, so that sampling it doesn't alias.
    scale = min(1, 2 * math.tan(math.radians(camera.fov) / 2) * height / math.pi / image.width)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    panorama, seen = project(to_tensor(to_srgb(path, image).resize(size, Image.Resampling.LANCZOS)), camera, height)
    if image.has_transparency_data:
        alpha = to_tensor(image.convert("RGBA").getchannel("A").resize(size, Image.Resampling.BOX).convert("RGB"))
        seen &= project(-F.max_pool2d(-alpha, 3, 1, 1), camera, height)[0][0] > 0.99
    return panorama, ~seen
