"""The paper's losses. Velocities are [B, ...]: one sample to a row, in any shape after that."""

import torch.nn.functional as F
from torch import Tensor


def flow_loss(v: Tensor, target: Tensor) -> Tensor:
    """Eq. 2, for one modality: the mean squared error of the velocity."""
    return F.mse_loss(v.float(), target.float())


def similarity_loss(v_rgb: Tensor, v_depth: Tensor) -> Tensor:
    """Eq. 5: each sample's squared cosine between its two predicted velocities, averaged."""
    return F.cosine_similarity(v_rgb.flatten(1).float(), v_depth.flatten(1).float()).square().mean()


def stage1_losses(v: Tensor, target: Tensor, sim_weight: float) -> dict[str, Tensor]:
    """Eq. 6 as "loss", with its terms. Tensors are [B, M, ...]: RGB and, if M is 2, depth."""
    rgb = flow_loss(v[:, 0], target[:, 0])
    if v.shape[1] == 1:
        return {"loss": rgb, "rgb_loss": rgb}
    depth, sim = flow_loss(v[:, 1], target[:, 1]), similarity_loss(v[:, 0], v[:, 1])
    return {"loss": rgb + depth + sim_weight * sim, "rgb_loss": rgb, "depth_loss": depth, "sim_loss": sim}
