"""Users' pictures in, and ours out. In between, a picture is [3, H, W] in -1..1."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from atomic import replacing
from errors import InputError

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".tif": "TIFF", ".tiff": "TIFF"}
MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below what 360° cameras save


def open_image(path: Path, at_least: int | None = None) -> Image.Image:
    """Decoded and upright. Given `at_least`, a JPEG may come smaller and faster, with both sides that long."""
    try:
        with Image.open(path, formats=sorted(set(FORMATS.values()))) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError  # Pillow itself only warns, up to twice the limit
            if at_least:
                image.draft(None, (at_least, at_least))
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not a JPEG, PNG, WebP or TIFF picture. Convert it to one of those.") from error
    except (OSError, SyntaxError) as error:
        raise InputError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from error


def check_panorama_shape(path: Path, width: int, height: int) -> None:
    if abs(width - 2 * height) > 2:  # resizing rounds
        raise InputError(f"{path} has sides of {width / height:.3f}:1, but a full panorama's are 2:1")


def to_srgb(path: Path, image: Image.Image) -> Image.Image:
    """8-bit sRGB, from any mode and colour profile. What is transparent becomes black."""
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise InputError(f"{path} has 32-bit values, with no set white. Save it with 8 or 16 bits.")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert("RGB")
    if profile and profile[16:20].decode("latin-1").strip() == image.mode:  # the colour space that it describes
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError) as error:
            raise InputError(f"{path} has a damaged colour profile. Save it again as sRGB.") from error
    return image.convert("RGB")


def resize_panorama(
    image: Image.Image, height: int, method: Image.Resampling = Image.Resampling.LANCZOS
) -> Image.Image:
    """The filter reaches across the seam, as it does across any other column."""
    margin = math.ceil(3 * max(image.height / height, 1)) + 1
    wide = Image.new(image.mode, (image.width + 2 * margin, image.height))
    for turn in (-1, 0, 1):
        wide.paste(image, (margin + turn * image.width, 0))
    return wide.resize((2 * height, height), method, box=(margin, 0, margin + image.width, image.height))


def read_panorama(path: Path, height: int) -> Tensor:
    image = open_image(path, at_least=4 * height)
    check_panorama_shape(path, *image.size)
    return to_tensor(resize_panorama(to_srgb(path, image), height))


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def to_image(picture: Tensor) -> Image.Image:
    return Image.fromarray(((picture.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy())


def save_picture(picture: Tensor, path: Path, xmp: bytes = b"") -> None:
    kind, text = FORMATS[path.suffix.lower()], PngInfo()
    if xmp:
        text.add_itxt("XML:com.adobe.xmp", xmp)
    lossy = {"xmp": xmp, "quality": 95}
    options: dict[str, Any] = {"PNG": {"pnginfo": text}, "TIFF": {"tiffinfo": {700: xmp} if xmp else {}}}
    with replacing(path) as file:
        to_image(picture).save(file, kind, **options.get(kind, lossy))


def save_sheet(rows: Sequence[Tensor], path: Path) -> None:
    """Each of `rows` is pictures [N, 3, H, W], set side by side."""
    save_picture(torch.cat([torch.cat(list(row), dim=2) for row in rows], dim=1), path)
