"""Draws the README's picture with the bundled nano. Prompt n has seed n.

python -m scripts.figures
"""

from pathlib import Path

import torch

from images import save_sheet
from loading import load_model

PROMPTS = [
    "a room with red walls, a blue floor and a green ball",
    "a room with yellow walls, a white floor and a purple cone",
    "a room with blue walls, an orange floor, a white pillar and a red box",
    "a desert at sunset with a blue ball",
]


def main() -> None:
    model = load_model(device="cpu")
    rgb, depth = torch.stack([model.generate(prompt, seed) for seed, prompt in enumerate(PROMPTS)], dim=1)
    half_turned = rgb.roll(rgb.shape[-1] // 2, -1)  # the seam is in the middle
    save_sheet([rgb, depth, half_turned], Path("docs/samples.png"))


if __name__ == "__main__":
    main()
