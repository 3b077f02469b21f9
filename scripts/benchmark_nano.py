"""Times `sample.py --count 16` on a CPU beside a script that calls diffusers, as whole commands, for the same pictures.

diffusers has no depth and no ghost columns, so both sides run nano's stage-1 LoRA without them.

python -m scripts.benchmark_nano
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from safetensors.torch import load_file, save_file

from canvas360.cli.flags import COUNT, make_parser
from canvas360.images import open_image, to_tensor
from canvas360.metrics.psnr import psnr
from nano import NANO

ROOT = Path(__file__).parent.parent
PROMPT = "a room with red walls, a blue floor and a green ball"
BASELINE = "diffusers"


def seconds_for(*arguments: object) -> float:
    """Of a whole Python command, start-up included."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start


def commands(lora: Path, count: int, out: Path) -> dict[str, list[object]]:
    theirs = ["-m", "scripts.diffusers_sample", lora, PROMPT, out, "--count", count]
    ours = ["sample.py", "--lora", lora, "--prompt", PROMPT, "--out", out / "a.png", "--count", count]
    ours += ["--padding", "none", "--no-wrap-vae", "--guidance", 4, "--device", "cpu"]
    return {
        BASELINE: theirs,
        "diffusers, fused, 4 to a batch": [*theirs, "--fuse", "--batch", 4],
        "diffusers, fused, all in one batch": [*theirs, "--fuse", "--batch", count],
        "`sample.py`": ours,
        "`sample.py --solver dpm-solver`": [*ours, "--solver", "dpm-solver"],
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--count", type=COUNT, default=16, help="pictures (default: %(default)s)")
    parser.add_argument("--repeats", type=COUNT, default=1, help="the median counts (default: %(default)s)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        lora = Path(scratch, "lora.safetensors")
        save_file(load_file(NANO / "stage1.safetensors"), lora)  # without our header, which would ask for depth
        out = Path(scratch, "out")
        out.mkdir()
        seconds: dict[str, list[float]] = {}
        pictures = {}
        for _ in range(args.repeats):
            for name, command in commands(lora, args.count, out).items():
                seconds.setdefault(name, []).append(seconds_for(*command))
                files = sorted(out.glob("*.png"))
                pictures[name] = [to_tensor(open_image(file)) for file in files]
                for file in files:
                    file.unlink()

    print("| Command | Seconds | Speed | Median PSNR against the first row, dB |\n|---|---|---|---|")
    for name, times in seconds.items():
        speed = median(seconds[BASELINE]) / median(times)
        likeness = median(psnr(*pair) for pair in zip(pictures[name], pictures[BASELINE], strict=True))
        print(f"| {name} | {median(times):.1f} | {speed:.2f} | {'' if name == BASELINE else round(likeness)} |")


if __name__ == "__main__":
    main()
