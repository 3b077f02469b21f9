"""What of a model goes on its device. By default, as much as leaves room for the work."""

import torch

from loaders.offload import GB, Part, place, room_on
from model import Canvas360
from recipe import Recipe

# Bytes at the peak, in 16 bits, for each feature of each token; and for each feature of the VAE's widest picture.
# The tensors themselves come to 31, 69 and 30. The rest is for kernels' workspaces and the allocator.
FORWARD, BACKWARD, DECODING = 40, 90, 36


def working_bytes(model: Canvas360, recipe: Recipe | None) -> int:
    """An estimate of all that is not a frozen weight. `recipe` is None for sampling."""
    layout, config = model.layout, model.dit.config
    rows, images = layout.height // (2 * model.vae.stride), len(layout.offsets) + layout.stage - 1
    features = (model.text.length + images * rows * (2 * rows + 2)) * config.width
    decoding = DECODING * 2 * layout.height**2 * model.vae.config.block_out_channels[0]
    blocks, passing = len(model.dit.blocks), max(FORWARD * features * model.dtype.itemsize // 2, decoding)
    if recipe is None:
        return passing + GB
    kept = 4 * blocks + BACKWARD if recipe.checkpoint_blocks else BACKWARD * blocks  # blocks' inputs are fp32
    adapter = 20 * blocks * 10 * recipe.rank * config.width  # with its gradient, that of all ranks, and Adam's moments
    return max(passing, kept * features * recipe.batch_size * model.dtype.itemsize // 2) + adapter + GB


def fit(
    model: Canvas360, device: torch.device, dtype: torch.dtype, limit: float | None, recipe: Recipe | None = None
) -> None:
    """Moves a model from `load_base` to the device, within `limit` GB. The VAE and CLIP stay in fp32."""
    model.device, model.dtype = device, dtype
    t5_dtype = torch.bfloat16 if dtype == torch.float16 else dtype  # T5 overflows fp16
    t5 = Part(model.text.t5, list(model.text.t5.get_submodule("encoder.block").children()), t5_dtype)
    dit, room = Part(model.dit, model.dit.blocks, dtype), room_on(device, limit, working_bytes(model, recipe))
    for small in (model.vae, model.text.clip):
        small.to(device)
    if recipe is None:  # a sample reads its prompt once, so T5 only ever visits
        place([t5], device, 0)
    place([dit] if recipe is None else [dit, t5], device, room)
