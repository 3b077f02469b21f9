"""Draws the pictures in the docs with the bundled nano. Every seed is stated here.

python -m scripts.figures [--photos DIR --lora RUN_DIR]
"""

import math
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from flags import make_parser
from images import FORMATS, read_panorama, to_image
from loading import load_model
from masks import box, cut_out, outside_view
from model import Canvas360
from scripts.check_tasks import run
from sphere import Camera, look_up, view_rays

PROMPTS = [  # prompt n has seed n
    "a room with red walls, a blue floor and a green ball",
    "a room with yellow walls, a white floor and a purple cone",
    "a room with blue walls, an orange floor, a white pillar and a red box",
    "a desert at sunset with a blue ball",
]
CAMERA = Camera(0, -15, 100, 128, 96)
Cell = tuple[str, Tensor]


def save_grid(rows: list[list[Cell]], path: Path) -> None:
    sheet = Image.new("RGB", (260 * len(rows[0]) - 4, 148 * len(rows)), "white")
    for y, row in enumerate(rows):
        for x, (label, picture) in enumerate(row):
            sheet.paste(to_image(picture), (260 * x, 148 * y))
            ImageDraw.Draw(sheet).text((260 * x + 1, 148 * y + 130), label, "black", ImageFont.load_default(12))
    sheet.save(path, quality=90)


def tasks_on(model: Canvas360, picture: Tensor, words: tuple[str, str, str, str]) -> list[tuple[Tensor, Tensor]]:
    """What the model is given and what it returns, for style, edit, inpaint and outpaint, all with seed 0."""
    hole, photo = (
        box(128, 100, -20, 90, 110),
        look_up(picture, view_rays(96, 128, CAMERA.fov, CAMERA.yaw, CAMERA.pitch)),
    )
    placing: dict[str, Any] = {"fov": CAMERA.fov, "yaw": CAMERA.yaw, "pitch": CAMERA.pitch}
    return [
        (picture, run(model, "style", picture, words[0], 0)),
        (picture, run(model, "edit", picture, words[1], 0)),
        (cut_out(picture, hole), run(model, "inpaint", picture, words[2], 0, mask=hole)),
        (cut_out(picture, outside_view(128, CAMERA)), run(model, "outpaint", photo, words[3], 0, **placing)),
    ]


def draw_world() -> None:
    model = load_model(device="cpu")
    samples = [model.generate(prompt, seed) for seed, prompt in enumerate(PROMPTS)]
    words = ("cartoon", "Remove the green ball", "a yellow cone", "a room")
    tasks = list(
        zip(
            ("style", "edit", "inpaint", "outpaint"),
            words,
            tasks_on(load_model(stage=2, device="cpu"), samples[0][0], words),
            strict=True,
        )
    )
    names = [
        prompt.removeprefix("a room with ").replace(" and a", ",").replace(", an ", ", ").replace(", a ", ", ")
        for prompt in PROMPTS
    ]
    rows = [
        [(name, rgb) for name, (rgb, _) in zip(names, samples, strict=True)],
        [("its depth", depth) for _, depth in samples],
        [(f"given, to {task}", given) for task, _, (given, _) in tasks],
        [(f'"{text}"', result) for _, text, (_, result) in tasks],
    ]
    save_grid(rows, Path("docs/samples.png"))


def draw_photos(folder: Path, lora: str) -> None:
    """Three panoramas, evenly spaced by name: under the bundled adapter, and under one trained on the folder."""
    paths, rows = sorted(path for path in folder.iterdir() if path.suffix.lower() in FORMATS), []
    labels = ("style: sepia", "edit: Add a red ball", "inpaint", "outpaint")
    for name, adapter in {"bundled": None, "trained on photos": lora}.items():
        model = load_model(lora=adapter, stage=2, device="cpu")
        for path in paths[:: math.ceil(len(paths) / 3)]:
            results = tasks_on(model, read_panorama(path, 128), ("sepia", "Add a red ball", "", ""))
            rows.append([(f"{label} ({name})", result) for label, (_, result) in zip(labels, results, strict=True)])
    save_grid(rows, Path("docs/photos.jpg"))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--photos", type=Path, metavar="DIR", help="draw the four tasks on real panoramas instead")
    parser.add_argument("--lora", default="runs/finetune", help="a run that trained on those (default: %(default)s)")
    args = parser.parse_args()
    if args.photos:
        draw_photos(args.photos, args.lora)
    else:
        draw_world()


if __name__ == "__main__":
    main()
