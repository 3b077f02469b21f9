"""A coloured point cloud from a panorama and its depth, as a binary PLY file."""

from pathlib import Path

import numpy as np
from torch import Tensor

from depth import CLIP_METRES
from files.atomic import replacing
from images import to_image
from sphere import panorama_rays

CLIPPED = 0.97  # of the depth's range. Beyond it lies the sky, and all else whose distance is unknown.


def save_points(panorama: Tensor, depth: Tensor, scene: str | None, path: Path) -> None:
    """`depth` is [H, W] in 0..1. Points are in metres if `scene` is given, and else in that range."""
    x, y, z = (panorama_rays(len(depth)) * depth * (CLIP_METRES[scene] if scene else 1)).numpy()
    red, green, blue = np.asarray(to_image(panorama)).transpose(2, 0, 1)
    # 3D programs expect right-handed axes, so forward becomes -z. Else the scene would be mirrored.
    points = np.rec.fromarrays([x, y, -z, red, green, blue], formats="<f4,<f4,<f4,u1,u1,u1")[depth.numpy() < CLIPPED]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(points)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {colour}" for colour in ("red", "green", "blue")),
        "end_header\n",
    ]
    with replacing(path) as file:
        file.write("\n".join(header).encode() + points.tobytes())
