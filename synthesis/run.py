"""Running one step over a folder: each rank takes every n-th source, and skips those that are done."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from tqdm import tqdm

from devices import from_all_ranks, rank, ranks, say
from errors import InputError
from files.pictures import read_panorama
from seeds import seed_for
from synthesis.ledger import Ledger
from synthesis.source import Fields, Source, Step
from synthesis.summary import summarise, write_metadata
from training.stopping import on_first_rank

ANNOTATES = ("caption", "depth")  # A panorama that one of these rejects can't train, and so is left out


def check_needs(ledger: Ledger, name: str) -> None:
    for index, source in enumerate(ledger.source_rows()):
        row = ledger.rows(index, source)[0]
        if row is None or row.get("task") or name == "caption":
            continue
        if not row.get("caption") or (name == "depth" and row.get("scene") not in ("indoor", "outdoor")):
            lack = "scene, indoor or outdoor" if row.get("caption") else "caption"
            raise InputError(f"{ledger.data / source['file_name']} has no {lack}. Run the caption step first.")


def make_rows(
    ledger: Ledger, name: str, settings: dict[str, Any], step: Callable[[], Step], index: int, given: Fields
) -> list[Fields]:
    row, seed = ledger.rows(index, given)[0], seed_for(settings["seed"], name, given["file_name"], index) % 2**31
    if row is None:
        return []
    path = ledger.data / given["file_name"]
    try:
        ledger.carry(given)
        if row.get("task"):  # made by an earlier step, in the source folder
            return []
        panorama = read_panorama(path, settings["height"], enlarge=False)
    except InputError as error:
        return [{"rejected": "bad file", "detail": str(error), "drops_source": True}]

    # Names differ with the settings, so they never meet those of files carried over from an earlier output.
    tag = seed_for(ledger.state["source"], repr(settings)) % 16**6
    source, teach = Source(row, panorama, seed, ledger.out, f"{name}/{index // 1000:03}/{index}-{tag:06x}"), step()
    try:
        rows = list(teach(source))
    except InputError as error:
        rows = [{"rejected": "bad file", "detail": str(error)}]
    made_by = {"made_by": {name: {"teacher": settings["teacher"], "seed": seed}}}
    return [made | ({"drops_source": name in ANNOTATES} if "rejected" in made else made_by) for made in rows]


@torch.no_grad()
def run_step(ledger: Ledger, name: str, settings: dict[str, Any], load: Callable[[], Step]) -> None:
    """`load()` loads the teachers, and is not called if this rank has no work left."""
    check_needs(ledger, name)
    ledger.begin(name, settings)
    step, own = cache(load), range(rank(), ledger.count, ranks())
    if not all(ledger.result_file(name, index).exists() for index in own):
        step()  # a teacher that fails does so before its name is recorded
    from_all_ranks([])
    on_first_rank(ledger.save)
    for index, row in enumerate(
        tqdm(ledger.source_rows(), name, ledger.count, unit="source", disable=rank() > 0 or None)
    ):
        if index in own and not ledger.result_file(name, index).exists():
            ledger.record(name, index, make_rows(ledger, name, settings, step, index, row))
    from_all_ranks([])

    def finish() -> None:
        if not all(ledger.result_file(name, index).exists() for index in range(ledger.count)):
            raise InputError(f"some ranks' results are not in {ledger.out}, which all nodes must share")
        ledger.state["steps"][name]["finished"] = True
        ledger.save()
        write_metadata(ledger)
        counts = summarise(ledger, name)
        say("\n".join(f"{count:>8}  {what}" for what, count in counts.items()))
        say(f"Wrote {ledger.out / 'metadata.jsonl'}. Check sheet.jpg and rejected.jsonl in {ledger.out / name}.")

    on_first_rank(finish)
