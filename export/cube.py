"""The six faces of a cube map. Folded as a cross, `up` and `down` join the top and bottom of `front`."""

from torch import Tensor

from sphere import look_up, view_rays

FACES = {"front": (0, 0), "right": (90, 0), "back": (180, 0), "left": (-90, 0), "up": (0, 90), "down": (0, -90)}


def cube_faces(panorama: Tensor) -> dict[str, Tensor]:
    """[3, H, 2 H] -> six of [3, H / 2, H / 2]."""
    size = panorama.shape[1] // 2
    return {name: look_up(panorama, view_rays(size, size, 90, yaw, pitch)) for name, (yaw, pitch) in FACES.items()}
