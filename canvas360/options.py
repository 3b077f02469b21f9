"""How to sample: the solver, guidance and the seam's switches, with each model's defaults."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from canvas360.errors import InputError
from canvas360.limits import check_limits
from canvas360.loading import ModelSpec
from flow import solve
from model import Layout

SOLVER_ORDERS = {"euler": 1, "dpm-solver": 2}


@dataclass(frozen=True)
class Options:
    """How to sample. None stands for the model's own default."""

    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    solver: str = "euler"
    wrap_vae: bool | None = None
    turn: bool | None = None


def clean_text(text: str) -> str:
    """Without halves of emoji, which programs leave when they cut text, and which no tokenizer takes."""
    if not isinstance(text, str):
        raise InputError(f"a prompt should be one string, not a {type(text).__name__}")
    return text.encode(errors="ignore").decode()


def with_defaults(options: Options, spec: ModelSpec, layout: Layout) -> dict[str, Any]:
    """Checked and complete. `layout` is the one that will run, which may have another padding than `spec`'s."""
    check_limits(steps=options.steps, guidance=options.guidance)
    if options.solver not in SOLVER_ORDERS:
        raise InputError(f"--solver should be one of {', '.join(SOLVER_ORDERS)}, not {options.solver}")
    guidance = spec.guidance if options.guidance is None else options.guidance
    if options.negative_prompt is not None and guidance == 1:
        raise InputError("--negative-prompt does nothing at a guidance of 1. Give a higher --guidance, such as 2.")
    steps = spec.steps
    if options.solver != "euler":
        steps = max(steps * 4 // 7, min(steps, 4))  # 16 in place of 28

    # Another padding than the model's own asks for another sampler: none for stock FLUX's, copy for DiT360's.
    # A public adapter, too, runs as its owners ran it.
    padding = layout.padding
    as_trained = padding == spec.layout.padding and not spec.public
    wrap_vae = as_trained or padding != "none"
    turn = (as_trained or padding == "velocity") and spec.base.kind != "flux-fill"
    return {
        "steps": options.steps or steps,
        "guidance": guidance,
        "negative": options.negative_prompt and clean_text(options.negative_prompt),
        "solver": options.solver,
        "padding": padding,
        "wrap_vae": wrap_vae if options.wrap_vae is None else options.wrap_vae,
        "turn": layout.stage == 1 and (turn if options.turn is None else options.turn),
    }


def solver_keywords(settings: dict[str, Any], progress: bool = False) -> dict[str, Any]:
    """What `with_defaults` gives, as keywords of `Canvas360.generate_batch`."""
    solver = partial(solve, order=SOLVER_ORDERS[settings["solver"]], progress=progress)
    return {key: settings[key] for key in ("steps", "guidance", "negative", "wrap_vae", "turn")} | {"solver": solver}
