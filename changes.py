"""Where an edit changed the picture, so that everywhere else can keep the user's own pixels."""

import torch.nn.functional as F
from torch import Tensor

NOTICEABLE = 0.06  # of colours in -1..1, once blurred: 8 levels of 255


def blur(x: Tensor, radius: int) -> Tensor:
    """[C, H, W]: a box filter that reaches across the seam."""
    x = F.pad(F.pad(x, (radius, radius), "circular")[None], (0, 0, radius, radius), "replicate")[0]
    return F.avg_pool2d(F.avg_pool2d(x, (1, 2 * radius + 1), 1), (2 * radius + 1, 1), 1)


def changed(before: Tensor, after: Tensor) -> Tensor:
    """[H, W] in 0..1, with a wide, soft edge. Blurring first cancels the fine detail that a model never copies."""
    height = before.shape[1]
    core = blur(after - before, 3).abs().amax(0, keepdim=True) > NOTICEABLE
    grown = blur(core.float(), height // 16) > 0  # by 11°, for faint edges and shadows
    return blur(grown.float(), height // 64)[0]
