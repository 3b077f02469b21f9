"""Between Pillow's images and the model's pictures, which are [3, H, W] in -1..1."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

MAX_HEIGHT = 4096  # of a picture that is held in floats: it then takes 400 MB


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def as_bytes(picture: Tensor) -> Tensor:
    return ((picture.clamp(-1, 1) + 1) * 127.5).round().byte()


def to_image(picture: Tensor) -> Image.Image:
    return Image.fromarray(as_bytes(picture).permute(1, 2, 0).cpu().numpy())


def resize_panorama(
    image: Image.Image, height: int, method: Image.Resampling = Image.Resampling.LANCZOS, width: int | None = None
) -> Image.Image:
    """The filter reaches across the seam, as it does across any other column."""
    margin = math.ceil(3 * max(image.height / height, 1)) + 1
    wide = Image.new(image.mode, (image.width + 2 * margin, image.height))
    for turn in (-1, 0, 1):
        wide.paste(image, (margin + turn * image.width, 0))
    return wide.resize((width or 2 * height, height), method, box=(margin, 0, margin + image.width, image.height))
