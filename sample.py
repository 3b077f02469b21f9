"""Generate a 360° panorama from a prompt, with its depth if the adapter makes it.

python sample.py --prompt "a room with red walls, a blue floor and a green ball"     nano, on any laptop
python sample.py --lora runs/pretrain --prompt "..."                                 an adapter that you trained
python sample.py --base flux-dev --lora FILE --prompt "..."                          FLUX.1-dev
"""

import argparse
from pathlib import Path

from depth import CLIP_METRES
from devices import DTYPES
from errors import InputError, short_errors
from export.files import SAMPLES, Extras, check_writable, save_sample, unused_path
from export.gpano import MAX_PROMPT_CHARACTERS
from export.viewer import OPENING_YAW
from flags import COUNT, HEIGHT, NOT_NEGATIVE, SEED, make_parser, number
from loading import Choice, choose_for_sampling, load_for_sampling
from nano.world import COLOURS, GROUNDS, SHAPES, TIMES
from padding import PADDINGS


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--prompt", required=True, help="what to draw; our adapters add their own prefix")
    add("--negative-prompt", help="what to steer away from, with a second pass a step")
    add("--count", type=COUNT, default=1, help="how many, from successive seeds (default: %(default)s)")
    add("--seed", type=SEED, default=0, help="of the noise (default: %(default)s)")
    add("--height", type=HEIGHT, help="in pixels; the width is twice this (default: the adapter's, else the base's)")
    add("--steps", type=number(int, 1, 1000), default=28, help="of the solver (default: %(default)s)")
    add("--guidance", type=NOT_NEGATIVE, help="how closely to follow the prompt (default: 3; 1 if the base has none)")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, metavar="F.png", help=f"PNG, JPEG, WebP or TIFF (default: a new name in {SAMPLES}/)")
    add("--scene", choices=list(CLIP_METRES), help="puts depth in metres: white is 10 m indoors, 100 m outdoors")
    add("--viewer", nargs="?", const="front", choices=list(OPENING_YAW), help="also F.html, to look around in")
    add("--cube", action="store_true", help="also the six cube faces, F.front.png and so on")
    add("--points", action="store_true", help="also F.ply, a coloured point cloud from the depth")

    add = parser.add_argument_group("model").add_argument
    add("--base", help="nano, flux-dev, a path or a hub id (default: the base of --lora, else nano)")
    add("--lora", help="a run folder, a file, a hub id or none (default: nano's own for nano, else none)")
    add("--padding", choices=PADDINGS, help="the ghost columns (default: the adapter's, else velocity)")
    add("--wrap-vae", action=argparse.BooleanOptionalAction, help="decode across the seam (default: if padded)")
    add("--device", help="such as cpu, cuda:1 or mps (default: the accelerator, else the CPU)")
    add("--precision", choices=list(DTYPES), help="of the DiT (default: fp32 on a CPU, else bf16 where it is fast)")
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


def output_path(args: argparse.Namespace, index: int) -> Path:
    if args.out is None:
        return unused_path(args.prompt, args.seed + index)
    return args.out if args.count == 1 else args.out.with_stem(f"{args.out.stem}-{index:0{len(str(args.count - 1))}}")


@short_errors()
def main(argv: list[str] | None = None) -> None:
    args = parse_flags(argv)
    if len(args.prompt) + len(args.negative_prompt or "") > MAX_PROMPT_CHARACTERS:
        raise InputError(f"the prompts are over the limit of {MAX_PROMPT_CHARACTERS} characters")
    check_writable(args.out or output_path(args, 0))
    choice = choose_for_sampling(args.base, args.lora)
    if args.points and len(choice.layout.offsets) == 1:
        raise InputError("--points needs depth, which only an adapter that was trained with depth makes")
    print(introduce(choice), flush=True)
    model = load_for_sampling(choice, args.height, args.padding, args.device, args.precision)
    if unread := model.text.unread(model.prompt(args.prompt)):
        print(f"T5 reads {model.text.length} tokens, so it misses the end of the prompt: {unread}")

    guidance = model.guidance if args.guidance is None else args.guidance
    options = {"steps": args.steps, "guidance": guidance, "negative": args.negative_prompt, "wrap_vae": args.wrap_vae}
    # Pictures get shared, so they record the last parts of paths only.
    base, adapter = Path(choice.base.name).name, choice.adapter and choice.adapter.path.name
    recorded = {"prompt": args.prompt, "base": base, "lora": adapter, "padding": model.layout.padding, **options}
    extras = Extras(args.scene, args.cube, args.points, args.viewer)
    for index, seed in enumerate(range(args.seed, args.seed + args.count)):
        pictures = model.generate(args.prompt, seed, **options, progress=True)
        print(*save_sample(pictures, output_path(args, index), recorded | {"seed": seed}, extras), sep="\n")


if __name__ == "__main__":
    main()
