"""Masks as people save them. White is filled and black is kept; a file that could mean otherwise is refused."""

from PIL import Image, ImageChops

from errors import InputError
from files.colour import to_rgb
from files.pictures import Source, check_panorama_shape, open_image
from images import resize_panorama

# Greys up to the first are kept, and from the second filled. That drops JPEG's ringing, and leaves a feathered edge.
KEPT, FILLED = 64, 192


def read_mask(path: Source, size: tuple[int, int]) -> Image.Image:
    """Mode L, resized to `size`: 255 is filled, 0 is kept, and greys blend."""
    image = open_image(path)
    check_panorama_shape(path, *image.size)
    advice = "Save it flat, white where to fill on black."
    if image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255):
        raise InputError(f"{path} has transparency, which means 'fill' in some programs and 'keep' in others. {advice}")
    grey = image if image.mode == "L" else to_rgb(path, image).convert("L")
    if image.mode in ("RGB", "RGBA", "P", "CMYK"):
        tint = ImageChops.difference(image.convert("RGB"), image.convert("L").convert("RGB"))
        if any(any(band.histogram()[KEPT:]) for band in tint.split()):
            raise InputError(f"{path} has colours, so it is unclear what to fill. {advice}")

    counts = grey.histogram()
    if not any(counts[KEPT + 1 :]):
        raise InputError(f"{path} is empty: its brightest value is {grey.getextrema()[1]} of 255. {advice}")
    if not any(counts[: KEPT + 1]):
        raise InputError(f"{path} has no black, so nothing would be kept. {advice}")
    if sum(counts[KEPT + 1 : FILLED]) > 4 * sum(counts[FILLED:]):
        raise InputError(f"{path} is grey rather than white, so it is unclear what to fill. {advice}")
    mask = grey.point([min(max(round(255 * (level - KEPT) / (FILLED - KEPT)), 0), 255) for level in range(256)])
    return mask if mask.size == size else resize_panorama(mask, size[1], Image.Resampling.BILINEAR, size[0])
