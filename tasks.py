"""Running a stage-2 task: from a canvas to the model's context, and from its output back into the user's picture."""

from typing import Any

from PIL import Image, ImageChops
from torch import Tensor

from canvas import Canvas
from colour import from_srgb, to_srgb
from fill import fill_holes
from images import resize_panorama, to_image, to_tensor
from masks import cut_out
from model import Canvas360
from prompts import instruction

SWEEPS = 40


def kept_part(image: Image.Image, mask: Image.Image, height: int) -> tuple[Tensor, Tensor]:
    """The picture [3, H, W] at the model's size, from its kept pixels alone, and where [H, W] it has enough of them."""
    image = image.convert("RGBA")
    image.putalpha(ImageChops.invert(mask))
    # Pillow weights colours by alpha as it resizes. Lanczos would ring at the mask's edge.
    method = Image.Resampling.HAMMING if image.height > height else Image.Resampling.BILINEAR
    small = to_tensor(resize_panorama(image, height, method))
    return small[:3], small[3] >= min(0, float(small[3].max()))


def repaint(model: Canvas360, canvas: Canvas, prompt: str = "", seed: int = 0, **options: Any) -> Image.Image:
    """With a mask, the result is the canvas with only that part changed. `options` are `Canvas360.generate`'s."""
    height, srgb = model.layout.height, to_srgb("the picture", canvas.image)

    def generate(context: Tensor) -> Tensor:
        return model.generate(instruction(canvas.task, prompt), seed, context=context, **options)[0].cpu()

    if canvas.mask is None:
        return to_image(generate(to_tensor(resize_panorama(srgb, height))))

    kept, known = kept_part(srgb, canvas.mask, height)
    fills = canvas.task in ("inpaint", "outpaint")
    generated = generate(cut_out(kept, ~known) if fills else to_tensor(resize_panorama(srgb, height)))
    if canvas.task != "style":
        # The model's copy of the kept part is a little off. Carrying that error smoothly into the hole hides the edge.
        generated = generated + fill_holes(kept - generated, known, SWEEPS)
    patch = resize_panorama(to_image(generated), canvas.image.height, width=canvas.image.width)
    result = Image.composite(from_srgb(patch, like=canvas.image), canvas.image, canvas.mask)
    result.info = {"icc_profile": canvas.image.info.get("icc_profile")}
    return result
