"""Depth as a picture, so that FLUX's VAE can encode it (Appendix B).

Depth is radial: metres from the camera's centre. It is clipped, then drawn linearly in three
equal channels, near dark and far white.
"""

from torch import Tensor

CLIP_METRES = {"indoor": 10.0, "outdoor": 100.0}


def depth_to_picture(metres: Tensor, scene: str) -> Tensor:
    """[H, W] metres -> [3, H, W] in -1..1."""
    return ((metres / CLIP_METRES[scene]).clamp(0, 1) * 2 - 1).expand(3, -1, -1)


def picture_to_depth(picture: Tensor) -> Tensor:
    """[3, H, W] in -1..1 -> [H, W] in 0..1. Times the scene's `CLIP_METRES`, that is metres."""
    return (picture.mean(0) / 2 + 0.5).clamp(0, 1)
