"""The six faces of a cube map. Folded as a cross, `up` and `down` join the top and bottom of `front`."""

from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from sphere import FACES, look_up, view_rays


def cube_faces(panorama: Image.Image) -> Iterator[tuple[str, Image.Image]]:
    """Each is half as high as the panorama. One channel at a time, as a camera's picture is a gigabyte in floats."""
    size = panorama.height // 2
    channels = [torch.from_numpy(np.array(band))[None] for band in panorama.split()]
    for name, (yaw, pitch) in FACES.items():
        rays = view_rays(size, size, 90, yaw, pitch)
        face = torch.cat([look_up(channel, rays).round().byte() for channel in channels])
        yield name, Image.fromarray(face.permute(1, 2, 0).numpy())
