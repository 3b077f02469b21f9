"""Picture files: users' in, and ours out."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Literal, Protocol

import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from errors import InputError
from files.atomic import replacing
from files.colour import to_srgb
from files.gpano import read_crop
from images import resize_panorama, to_image, to_tensor

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".tif": "TIFF", ".tiff": "TIFF"}
MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below what 360° cameras save. `open_image` applies ours


class Source(Protocol):
    """A path, or a picture inside another file. Its `str` names it in messages."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...


def open_image(path: Source, at_least: int | None = None) -> Image.Image:
    """Decoded and upright. Given `at_least`, a JPEG may come smaller and faster, with both sides that long."""
    try:
        with path.open("rb") as file:
            image = Image.open(file, formats=sorted(set(FORMATS.values())))
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels")
            if at_least:
                image.draft(None, (at_least, at_least))
            image.getexif().get_ifd(ExifTags.IFD.Exif)  # read now, while a TIFF's file is open
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not a JPEG, PNG, WebP or TIFF picture. Export HEIC, HDR and raw files as one of those."
        ) from error
    except (OSError, SyntaxError) as error:
        raise InputError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from error


def is_two_to_one(width: int, height: int) -> bool:
    return abs(width - 2 * height) <= 2  # resizing rounds


def check_panorama_shape(path: object, width: int, height: int) -> None:
    if not is_two_to_one(width, height):
        raise InputError(f"{path} has sides of {width / height:.3f}:1, but a full panorama's are 2:1")


def check_whole_panorama(path: object, image: Image.Image) -> None:
    if read_crop(path, image):
        raise InputError(f"{path} is part of a panorama, by its GPano tags. Complete it with --task outpaint first.")
    check_panorama_shape(path, *image.size)


def read_panorama(path: Source, height: int, enlarge: bool = True) -> Tensor:
    image = open_image(path, at_least=4 * height)
    check_whole_panorama(path, image)
    return to_tensor(resize_panorama(to_srgb(path, image), height if enlarge else min(height, image.height)))


def save_image(image: Image.Image, path: Path, xmp: bytes = b"") -> None:
    kind, text = FORMATS[path.suffix.lower()], PngInfo()
    if xmp:
        text.add_itxt("XML:com.adobe.xmp", xmp)
    lossy = {"xmp": xmp, "quality": 95}
    options: dict[str, Any] = {"PNG": {"pnginfo": text}, "TIFF": {"tiffinfo": {700: xmp} if xmp else {}}}
    with replacing(path) as file:
        image.save(file, kind, icc_profile=image.info.get("icc_profile"), **options.get(kind, lossy))


def save_sheet(rows: Sequence[Tensor], path: Path) -> None:
    """Each of `rows` is pictures [N, 3, H, W], set side by side."""
    save_image(to_image(torch.cat([torch.cat(list(row), dim=2) for row in rows], dim=1)), path)
