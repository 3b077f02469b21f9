"""Generate a 360° panorama from a prompt, with its depth if the adapter makes it.

python sample.py --prompt "a room with red walls, a blue floor and a green ball"     nano, on any laptop
python sample.py --lora runs/pretrain --prompt "..."                                 an adapter that you trained
python sample.py --base flux-dev --lora FILE --prompt "..."                          FLUX.1-dev
"""

import argparse
import itertools
import re
import tempfile
from pathlib import Path

from depth import CLIP_METRES, picture_to_depth
from depth_files import save_depth
from devices import DTYPES
from errors import InputError, short_errors
from flags import COUNT, NOT_NEGATIVE, SEED, make_parser, number
from images import FORMATS, save_picture
from loading import Choice, choose_for_sampling, load_for_sampling
from nano.world import COLOURS, GROUNDS, SHAPES, TIMES
from padding import PADDINGS

SAMPLES = Path("samples")


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--prompt", required=True, help="what to draw; our adapters add their own prefix")
    add("--negative-prompt", help="what to steer away from, with a second pass a step")
    add("--out", type=Path, metavar="F.png", help=f"PNG, JPEG, WebP or TIFF (default: a new name in {SAMPLES}/)")
    add("--count", type=COUNT, default=1, help="how many, from successive seeds (default: %(default)s)")
    add("--seed", type=SEED, default=0, help="of the noise (default: %(default)s)")
    add("--height", type=COUNT, help="in pixels; the width is twice this (default: the adapter's, else the base's)")
    add("--steps", type=number(int, 1, 1000), default=28, help="of the solver (default: %(default)s)")
    add(
        "--guidance",
        type=NOT_NEGATIVE,
        help="how closely to follow the prompt (default: 3.0; 1 for a base with no guidance)",
    )
    add(
        "--scene", choices=list(CLIP_METRES), help="records the depth's scale: white is 10 m indoors and 100 m outdoors"
    )
    add("--base", help="nano, flux-dev, a path or a hub id (default: the base of --lora, else nano)")
    add("--lora", help="a run folder, a file, a hub id or none (default: nano's own for nano, else none)")
    add(
        "--padding",
        choices=PADDINGS,
        help="the ghost columns; DiT360's adapter needs copy (default: the adapter's, else velocity)",
    )
    add(
        "--wrap-vae",
        action=argparse.BooleanOptionalAction,
        help="decode across the seam (default: yes, but for --padding none)",
    )
    add("--device", help="such as cpu, cuda:1 or mps (default: the accelerator, else the CPU)")
    add(
        "--precision",
        choices=list(DTYPES),
        help="of the DiT (default: fp32 on a CPU, bf16 where that is fast, else fp16)",
    )
    return parser.parse_args(argv)


def introduce(choice: Choice) -> str:
    adapter = f"the adapter {choice.adapter.path.name}" if choice.adapter else "no adapter"
    if choice.base.name != "nano":
        return f"Running {choice.base.name} with {adapter}."
    return (
        f"Running nano, a small FLUX, with {adapter}. It draws rooms and landscapes ({', '.join(GROUNDS)}; at "
        f"{', '.join(TIMES)}) with things ({', '.join(SHAPES)}) in {', '.join(COLOURS)}. "
        "For FLUX.1-dev, use --base flux-dev."
    )


def depth_path(path: Path) -> Path:
    return path.with_suffix(".depth.png")


def output_path(args: argparse.Namespace, index: int) -> Path:
    if args.out:
        return (
            args.out if args.count == 1 else args.out.with_stem(f"{args.out.stem}-{index:0{len(str(args.count - 1))}}")
        )
    words = "-".join(re.findall(r"\w+", args.prompt.lower()))[:50].strip("-") or "panorama"
    names = (SAMPLES / f"{words}-seed{args.seed + index}{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
    return next(name for name in names if not name.exists() and not depth_path(name).exists())


def check_output(path: Path) -> None:
    """Before the long work, not after it."""
    if path.is_dir() or path.suffix.lower() not in FORMATS:
        raise InputError(f"--out {path} should be a file name that ends in one of {' '.join(FORMATS)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"can't write to {path.parent}: {error.strerror}") from error


@short_errors()
def main(argv: list[str] | None = None) -> None:
    args = parse_flags(argv)
    check_output(args.out or output_path(args, 0))
    choice = choose_for_sampling(args.base, args.lora)
    print(introduce(choice), flush=True)
    model = load_for_sampling(choice, args.height, args.padding, args.device, args.precision)
    if unread := model.text.unread(model.prompt(args.prompt)):
        print(f"T5 reads {model.text.length} tokens, so it misses the end of the prompt: {unread}")

    for index in range(args.count):
        rgb, *depth = model.generate(
            args.prompt,
            args.seed + index,
            args.steps,
            args.guidance,
            args.negative_prompt,
            args.wrap_vae,
            progress=True,
        )
        path = output_path(args, index)
        save_picture(rgb, path)
        print(path)
        if depth:
            save_depth(picture_to_depth(depth[0]), depth_path(path), args.scene)
            print(depth_path(path))


if __name__ == "__main__":
    main()
