"""Generate a sample for each test row of a data set, laid out for score.py. The same command again resumes.

python generate.py --lora runs/pretrain --data set --out text               from the captions: Tables 1 and 6
python generate.py --lora runs/finetune --data set --out tasks              from the contexts: Tables 9 and 10
torchrun --nproc_per_node 8 generate.py ...                                 each rank takes a share of the rows

Pictures are the model's own, at its size. Unlike sample.py, this pastes nothing of the input back.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from devices import from_all_ranks, pick_device, process_group, rank, ranks, say
from errors import InputError, short_errors, some
from files.atomic import write_json, write_json_lines
from files.image_folder import FolderPairs, FolderPanoramas
from files.pictures import save_image
from files.rows import Row
from files.tensors import read_json
from flags.common import COUNT, make_parser
from flags.sampling import add_model_flags, add_solver_flags, load_from_flags, solver_options
from images import to_image
from loading import choose_for_sampling
from prompts import TASKS
from training.stopping import on_first_rank


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="a data set, as for training")
    add("--out", type=Path, required=True, metavar="DIR", help="for the samples, with reference/ and given/ inside")
    add("--split", help="whose rows to take, or all (default: test; all if no row has a split)")
    add("--limit", type=COUNT, metavar="N", help="of each task, evenly spaced; the paper takes 500 (default: no limit)")
    add("--stage", type=int, choices=(1, 2), help="1 for captions, 2 for tasks (default: the adapter's, else 1)")
    add_solver_flags(add)
    add_model_flags(parser)
    return parser.parse_args(argv)


def pick_rows(args: argparse.Namespace, stage: int, rows: list[Row]) -> list[Row]:
    """Stage 2 takes the rows that have a task. If none has, they all get holes, as in training."""
    splits = {row.split for row in rows if row.split}
    split = (args.split or ("test" if splits else "all")).lower()
    if split not in (*splits, "all"):
        raise InputError(f"{args.data} has no row in the split {split}. Give --split {' or '.join([*splits, 'all'])}.")
    rows, picked = [row for row in rows if split in (row.split, "all")], []
    for task in TASKS if stage == 2 and any(row.task for row in rows) else [None]:
        own = [row for row in rows if row.task == task]
        count = min(args.limit or len(own), len(own))
        picked += [own[i * len(own) // count] for i in range(count)]
    if rows and not picked:
        raise InputError(f"every row of {args.data} has a task, so it needs a stage-2 adapter")
    say(
        f"Taking {len(picked)} rows of {args.data}: " + ("any, held out or not" if split == "all" else f"split {split}")
    )
    return picked


def result_row(data: FolderPanoramas | FolderPairs, index: int, seed: int) -> dict[str, Any]:
    row, task = data.row(index), data.task(index, index) if isinstance(data, FolderPairs) else None
    name = f"{task or 'text'}/{index:06}.png"
    given = {"task": task, "context_file_name": f"given/{name}"} if task else {}
    return {"file_name": name, "caption": row.caption, **given, "source": str(row.file_name), "seed": seed + index}


def check_same_work(out: Path, settings: dict[str, Any]) -> None:
    before = read_json(out / "generation.json")
    if not before and (out.is_file() or any(out.glob("[!.]*"))):
        raise InputError(f"{out} already holds files that this command did not write. Choose another --out.")
    if changes := [f"{key} was {value}" for key, value in before.items() if settings.get(key) != value]:
        raise InputError(f"{out} holds samples with other settings ({some(changes)}). Choose another --out.")


@short_errors()
def main(argv: list[str] | None = None) -> None:
    args = parse_flags(argv)
    with process_group(pick_device(args.device)):
        choice = choose_for_sampling(args.base, args.lora, args.stage)
        stage, height = choice.layout.stage, args.height or choice.layout.height
        pick = partial(pick_rows, args, stage)
        data = (
            FolderPairs(args.data, height, pick)
            if stage == 2
            else FolderPanoramas(args.data, height, False, None, pick)
        )
        settings = {"base": choice.base.name, "lora": choice.adapter and choice.adapter.fingerprint(), "height": height}
        settings |= {"data": data.identity(), "seed": args.seed, "padding": args.padding, **solver_options(args)}
        check_same_work(args.out, settings)
        model, rows = load_from_flags(choice, args), [result_row(data, index, args.seed) for index in range(len(data))]

        def begin() -> None:
            """The rows come first, so that score.py misses the pictures of an unfinished folder."""
            write_json(args.out / "generation.json", settings)
            write_json_lines(args.out / "metadata.jsonl", rows)
            beside = [
                row | {"context_file_name": f"../given/{row['file_name']}"} if stage == 2 else row for row in rows
            ]
            write_json_lines(args.out / "reference" / "metadata.jsonl", beside)

        from_all_ranks([])  # all have checked the folder before one writes to it
        on_first_rank(begin)
        for index in tqdm(range(rank(), len(rows), ranks()), unit="sample", disable=rank() > 0 or None):
            if (args.out / (name := rows[index]["file_name"])).exists():
                continue
            true = data.pictures(index, index)  # a hole that the row leaves open is drawn from its place alone
            context = true[1] if stage == 2 else None
            sample = model.generate(
                data.caption(index, index), rows[index]["seed"], context=context, **solver_options(args)
            )
            for folder, picture in zip(("reference", "given"), true, strict=False):
                save_image(to_image(picture), args.out / folder / name)
            save_image(to_image(sample[0]), args.out / name)  # last, as it marks the row done
        from_all_ranks([])
    say(f"Score them with: python score.py {args.out} --reference {args.out / 'reference'} --metrics paper")


if __name__ == "__main__":
    main()
