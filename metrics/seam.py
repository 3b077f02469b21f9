"""The seam ratio: is the jump across the seam any larger than the jumps inside the picture?"""

from torch import Tensor


def seam_ratio(pictures: Tensor, token: int = 16) -> float:
    """Over pictures [N, 3, H, W], at least 100 of them for a steady figure. 1 means no seam.

    The seam is compared with the other token boundaries, not with all columns: against those, any
    patch structure in the pictures would read as a seam.
    """
    jumps = (pictures - pictures.roll(1, -1)).abs().mean((0, 1, 2))[::token]  # into each token's first column
    return float(jumps[0] / jumps[1:].mean())
