"""The ablations' tables and pictures, as docs/ablations.md shows them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from canvas360.images import open_image, to_tensor
from canvas360.sheets import Cell, save_sheet
from canvas360.storage import read_json, write_json
from nano.judge import HEIGHT
from scripts.ablation.measure import Figures
from scripts.ablation.plan import PAPER_CLAIMS, RUNS, SAMPLING_CLAIMS, Claim
from scripts.ablation.verdict import gain, interval, verdict

Results = dict[str, list[Figures]]  # "run/sampler" -> each seed's


class Measure(NamedTuple):
    heading: str
    format: str
    higher_is_better: bool = False


MEASURES = {
    "seam_jump": Measure("Seam jump", ".2f"),
    "seam": Measure("Seam ratio", ".2f"),
    "floor_error": Measure("Floor-line error, px", ".3f"),
    "overlap": Measure("Object IoU", ".3f", higher_is_better=True),
    "frechet": Measure("Fréchet distance", ".2f"),
    "colours": Measure("Right colours", ".1%", higher_is_better=True),
    "dark": Measure("Dark outputs", ".1%"),
    "depth_error": Measure("Depth error, px", ".2f"),
    "psnr": Measure("PSNR in the hole, dB", ".2f", higher_is_better=True),
    "inpaint_psnr": Measure("Inpainting, dB", ".2f", higher_is_better=True),
    "outpaint_psnr": Measure("Outpainting, dB", ".2f", higher_is_better=True),
}
PADDING = {
    "No padding": "none/plain",
    "Copied columns": "copy/plain",
    "Velocity padding": "velocity/plain",
}
SAMPLERS = {
    "Velocity padding, stock VAE": "velocity/stock-vae",
    "Velocity padding, ghosts dropped": "velocity/ghosts-dropped",
    "Velocity padding, random yaw": "velocity/turned",
    "Copied columns, random yaw": "copy/turned",
    "No padding, ghosts added": "none/ghosts-added",
    "No padding, random yaw": "none/turned",
}
DEPTH = {
    "RGB alone": "velocity/plain",
    "+ depth": "depth/plain",
    "+ position offset": "offset/plain",
    "+ L_sim": "full/plain",
}
STAGE2 = {
    "From the base": "from-base/plain",
    "From the base, twice the steps": "from-base-longer/plain",
    "From stage 1": "from-stage-1/plain",
}
PANORAMA_MEASURES = ["seam_jump", "seam", "floor_error", "overlap", "frechet", "colours", "dark", "depth_error"]
TABLES = {
    "Padding": (PADDING, PANORAMA_MEASURES[:5]),
    "Depth": (DEPTH, PANORAMA_MEASURES[2:]),
    "Stage 2": (STAGE2, ["inpaint_psnr", "outpaint_psnr", "floor_error", "seam"]),
    "Samplers": (SAMPLERS, PANORAMA_MEASURES[:5]),
}


def read_results(out: Path, seeds: int) -> Results:
    controls = read_json(out / "controls" / "figures.json")
    results = {f"controls/{label}": [figures] for label, figures in controls.items()}
    for seed in range(seeds):
        for run in RUNS:
            for sampler, figures in read_json(out / f"seed{seed}" / run / "figures.json").items():
                results.setdefault(f"{run}/{sampler}", []).append(figures)
    return results


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))


def mean_and_margin(seeds: list[Figures], name: str) -> str:
    if name not in seeds[0]:
        return ""
    style = MEASURES[name].format
    if len(seeds) == 1:
        return format(seeds[0][name], style)
    mean, _, high = interval([figures[name] for figures in seeds])
    return f"{mean:{style}} ± {high - mean:{style}}"


def measures_table(rows: dict[str, str], names: list[str], results: Results) -> str:
    cells = [[label, *(mean_and_margin(results[source], name) for name in names)] for label, source in rows.items()]
    return table(["", *(MEASURES[name].heading for name in names)], cells)


def claim_row(claim: Claim, results: Results) -> list[str]:
    heading, style, higher_is_better = MEASURES[claim.measure]
    treatment = [figures[claim.measure] for figures in results[claim.treatment]]
    control = [figures[claim.measure] for figures in results[claim.control]]
    found = gain(treatment, control, higher_is_better)
    return [
        claim.text,
        verdict(found, style),
        heading,
        f"{interval(control).mean:{style}} → {interval(treatment).mean:{style}}",
        f"{found.mean:+{style}} ({found.low:+{style}} to {found.high:+{style}})",
    ]


def claims_table(claims: list[Claim], results: Results) -> str:
    headings = ["Claim", "Verdict", "Measure", "Without → with", "Gain (95% interval)"]
    return table(headings, [claim_row(claim, results) for claim in claims])


def all_tables(results: Results) -> dict[str, str]:
    """By their titles."""
    controls = {source.removeprefix("controls/"): source for source in results if source.startswith("controls/")}
    return {
        "The paper's claims": claims_table(PAPER_CLAIMS, results),
        "Our sampling defaults": claims_table(SAMPLING_CLAIMS, results),
        **{title: measures_table(rows, names, results) for title, (rows, names) in TABLES.items()},
        "Controls": measures_table(controls, PANORAMA_MEASURES, results),
    }


def write_tables(out: Path, seeds: int) -> None:
    results = read_results(out, seeds)
    write_json(out / "figures.json", results)
    sections = [f"## {title}\n\n{rows}" for title, rows in all_tables(results).items()]
    (out / "report.md").write_text("\n".join(sections), encoding="utf-8")


def draw_pictures(out: Path) -> None:
    """The first samples of seed 0."""

    def row(label: str, path: Path, image: int = 0, roll: int = 0) -> list[Cell]:
        """From a sheet that `save_shown` wrote."""
        strip = to_tensor(open_image(path)).split(HEIGHT, 1)[image]
        pictures = [torch.roll(picture, roll, -1) for picture in strip.split(2 * HEIGHT, 2)]
        return [("" if index else label, picture) for index, picture in enumerate(pictures)]

    def sheet(source: str) -> Path:
        return out / "seed0" / f"{source}.png"

    seams = [row("The base, with no adapter", out / "controls" / "base.png", roll=HEIGHT)]
    seams += [row(label, sheet(source), roll=HEIGHT) for label, source in PADDING.items()]
    save_sheet(seams, out / "seams.png")

    ladder = [row(label, sheet(source)) for label, source in DEPTH.items()]
    ladder.append(row("The last row's depth", sheet("full/plain"), image=1))
    save_sheet(ladder, out / "ladder.png")

    completions = [row("The context", sheet("from-base/plain"), image=1)]
    completions += [row(label, sheet(source)) for label, source in STAGE2.items()]
    save_sheet(completions, out / "completion.png")
