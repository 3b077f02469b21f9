"""From any of Pillow's modes and colour profiles to 8-bit RGB. `path` only names the picture in messages."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from errors import InputError

SRGB = ImageCms.createProfile("sRGB")


def profile_of(path: object, image: Image.Image) -> ImageCms.ImageCmsProfile | None:
    """Its colour profile, if it has one for its mode."""
    data = image.info.get("icc_profile")
    if not data or data[16:20].decode("latin-1").strip() != image.mode:
        return None
    try:
        return ImageCms.ImageCmsProfile(io.BytesIO(data))
    except OSError as error:
        raise InputError(f"{path} has a damaged colour profile. Save it again as sRGB.") from error


def convert_colours(path: object, image: Image.Image, source: Any, target: Any) -> Image.Image:
    try:
        converted = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    except ImageCms.PyCMSError as error:
        raise InputError(f"{path} has a colour profile that can't be used. Save it again as sRGB.") from error
    converted.info = {}
    return converted


def to_rgb(path: object, image: Image.Image) -> Image.Image:
    """8-bit RGB, from any mode. RGB values stay as they are, with their profile. What is transparent becomes black."""
    data = image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise InputError(f"{path} has 32-bit values, with no set white. Save it with 8 or 16 bits.")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) / np.float32(257)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert("RGB")
    if image.mode in ("CMYK", "LAB") and (profile := profile_of(path, image)):
        return convert_colours(path, image, profile, SRGB)
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info["icc_profile"] = data
    if not profile_of(path, image):
        del image.info["icc_profile"]
    return image


def to_srgb(path: object, image: Image.Image) -> Image.Image:
    image = to_rgb(path, image)
    profile = profile_of(path, image)
    return convert_colours(path, image, profile, SRGB) if profile else image


def from_srgb(image: Image.Image, like: Image.Image) -> Image.Image:
    """In the colour profile of `like`."""
    profile = profile_of("the picture", like)
    return convert_colours("the picture", image, SRGB, profile) if profile else image
