"""Tests the paper's claims on a small FLUX that has seen only perspective views.

    python -m scripts.ablate               on the accelerator, if there is one
    python -m scripts.ablate --seeds 6     more seeds add to a finished run

It encodes its data, trains the base, trains and measures nine adapters for each seed, and writes the tables and
pictures of docs/ablations.md to --out. It resumes if stopped. scripts/ablation/plan.py has the design.
"""

from collections.abc import Iterable
from concurrent.futures import Executor, Future
from dataclasses import asdict
from pathlib import Path

import torch

from canvas360.cli.flags import COUNT, add_device_flag, add_plain_flag, make_parser
from canvas360.devices import pick_device
from canvas360.errors import short_errors
from canvas360.storage import check_settings, output_folder, write_json
from scripts.ablation.base import is_trained, prepare_base
from scripts.ablation.data import encode_shard, shards
from scripts.ablation.plan import RUNS, SEEDS, Sizes
from scripts.ablation.pool import wait_for, worker_pool
from scripts.ablation.report import draw_pictures, write_tables
from scripts.ablation.runs import Experiment

SIZES = Sizes()


def encode(pool: Executor, experiment: Experiment, kind: str) -> list[Future[None]]:
    files = shards(experiment.out / "data", kind, experiment.row_count(kind))
    missing = {path: rows for path, rows in files.items() if not path.exists()}
    return [pool.submit(encode_shard, kind, rows, path, experiment.device) for path, rows in missing.items()]


def chains() -> Iterable[list[str]]:
    """Each run that starts from the base, with those that continue it. The longest come first."""
    for first in reversed(RUNS):
        if RUNS[first].start is None:
            yield [first, *(name for name, run in RUNS.items() if run.start == first)]


def prepare(pool: Executor, experiment: Experiment) -> None:
    jobs = []
    prepare_base(experiment.out / "base", experiment.sizes)
    if not is_trained(experiment.out / "base"):
        wait_for("Encoding views", encode(pool, experiment, "views"))
        jobs.append(pool.submit(experiment.train_base))
    jobs += encode(pool, experiment, "panoramas") + encode(pool, experiment, "pairs")
    wait_for("Training the base, and encoding panoramas", jobs)


def submit_seed(pool: Executor, experiment: Experiment, seed: int) -> list[Future[None]]:
    unfinished = [names for names in chains() if not all(experiment.is_measured(seed, name) for name in names)]
    return [pool.submit(experiment.train_and_measure, seed, names) for names in unfinished]


def run_seeds(pool: Executor, experiment: Experiment, seeds: int) -> None:
    """All are queued at once, so that no worker idles. The report is rewritten as each seed ends."""
    has_controls = (experiment.out / "controls" / "figures.json").exists()
    controls = [] if has_controls else [pool.submit(experiment.measure_controls)]
    jobs = [submit_seed(pool, experiment, seed) for seed in range(seeds)]
    wait_for("Measuring the controls", controls)
    for seed in range(seeds):
        wait_for(f"Training and measuring seed {seed}", jobs[seed])
        write_tables(experiment.out, seed + 1)
        draw_pictures(experiment.out)


@short_errors()
def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/ablations"), help="folder for runs and report (default: %(default)s)")
    add("--seeds", type=COUNT, default=SEEDS, help="number of training seeds (default: %(default)s)")
    add("--workers", type=COUNT, default=torch.get_num_threads(), help="number of processes (default: one a core)")
    add_device_flag(add)
    add_plain_flag(add)
    args = parser.parse_args(argv)
    precision = "fp32" if args.plain else "bf16"
    experiment = Experiment(args.out, SIZES, str(pick_device(args.device)), precision, compile=not args.plain)

    settings = asdict(SIZES) | {"precision": precision}
    with output_folder(args.out / "sizes.json", list(settings)) as stored:
        check_settings(args.out, stored, settings)
        write_json(args.out / "sizes.json", settings)
        print(f"Each run logs its progress in a .txt file under {args.out}", flush=True)
        with worker_pool(args.workers) as pool:
            prepare(pool, experiment)
            run_seeds(pool, experiment, args.seeds)
    print(f"Wrote report.md, figures.json, seams.png, ladder.png and completion.png in {args.out}")


if __name__ == "__main__":
    main()
