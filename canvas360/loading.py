"""A base and its adapters, put together: ready to sample, or ready to train."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from canvas360.adapters import Adapter, open_adapter
from canvas360.bases import Base, load_base, open_base
from canvas360.devices import DTYPES, pick_device, sampling_precision
from canvas360.distributed import print0
from canvas360.errors import InputError
from canvas360.hub import local_path
from canvas360.lora_formats import stack
from canvas360.placement import place_on_device
from canvas360.prompts import TASKS
from canvas360.public import ADAPTERS, BASES, PublicAdapter, public_base
from canvas360.seeds import seed_for
from lora import Factors, new_factors
from model import Canvas360, Layout
from nano import NANO
from padding import PADDINGS
from recipe import Recipe

BUNDLED_ADAPTERS = {stage: NANO / f"stage{stage}.safetensors" for stage in (1, 2)}
Name = str | os.PathLike[str]
Names = Name | Sequence[Name] | None
Log = Callable[[str], None]


@dataclass(frozen=True)
class ModelSpec:
    """What --base and --lora come to, before any large file is read."""

    base: Base
    adapters: tuple[Adapter, ...]
    layout: Layout

    @property
    def adapter(self) -> Adapter | None:
        """The first, which sets the layout."""
        return self.adapters[0] if self.adapters else None

    @property
    def public(self) -> PublicAdapter | None:
        return self.adapter.public if self.adapter else None

    @property
    def steps(self) -> int:
        return self.public.steps if self.public and self.public.base == self.base.kind else self.base.steps

    @property
    def guidance(self) -> float:
        if self.public and self.public.base == self.base.kind:
            return self.public.guidance
        return self.base.guidance if self.layout.guidance is None else self.layout.guidance

    @property
    def tasks(self) -> tuple[str | None, ...]:
        """What it can do. None is text to panorama."""
        trained = self.adapter.layout if self.adapter and not self.public else None
        if trained and trained.stage == 2:
            return () if self.base.kind == "flux-fill" else TASKS
        if trained and self.base.kind == "flux-kontext":  # stage 1 may start from it too
            return (None, *BASES["flux-kontext"].tasks)
        return BASES[self.base.kind].tasks


def open_adapters(lora: Names, scale: float | Sequence[float] | None) -> tuple[Adapter, ...]:
    given = [lora] if isinstance(lora, str | os.PathLike) else lora or []
    names = [os.fspath(name) for name in given if name != "none"]
    scales = list(scale) if isinstance(scale, Sequence) else [1.0] * len(names) if scale is None else [scale]
    if len(scales) != len(names) or not all(isinstance(x, int | float) and math.isfinite(x) for x in scales):
        raise InputError(f"--lora-scale needs one number for each adapter, so {len(names)} here")
    return tuple(map(open_adapter, names, scales))


def choose(
    base: Name | None, lora: Names, stage: int | None, scale: float | Sequence[float] | None = None
) -> ModelSpec:
    """With no `base` or `stage`, they are those that the first adapter records; else nano and 1."""
    adapters = open_adapters(lora, scale)
    recorded = adapters[0].base if adapters else None
    if base is None and recorded and os.path.isabs(recorded) and not local_path(recorded):
        raise InputError(
            f"{adapters[0].name} was trained on {recorded}, which is not there. Give --base its new place."
        )
    name = os.fspath(base or recorded or "nano")
    for adapter in adapters:  # before any download
        if "nano" in (name, adapter.base) and (public_base(name) or public_base(adapter.base)):
            raise InputError(f"{adapter.name} was trained on {adapter.base}, and does not fit --base {name}")
    layout = adapters[0].layout if adapters else None
    opened = open_base(name, stage or (layout.stage if layout else 1))
    # A foreign LoRA, like no adapter at all, gets no depth and no prefix.
    return ModelSpec(opened, adapters, layout or Layout(opened.recipe.height))


def default_adapter(base: Name | None, task: str | None) -> Name | None:
    if base in (None, "nano"):
        return BUNDLED_ADAPTERS[2 if task else 1]
    kind = public_base(str(base))
    return next((key for key, row in ADAPTERS.items() if row.base == kind and task in row.default_for), None)


def refuse_task(spec: ModelSpec, task: str | None) -> InputError:
    """Names the base that can."""
    if spec.adapter and spec.layout.stage == 2:
        advice = "It does not fit a Fill base." if task else "Give --task and --image."
        return InputError(f"{spec.adapter.name} is a stage-2 adapter, which starts from a picture. {advice}")
    bases = " or ".join(f"--base {key}" for key, row in BASES.items() if task in row.tasks and key != "flux-schnell")
    running = spec.base.name + (f" with {spec.adapter.name}" if spec.adapter else "")
    if task is None:
        return InputError(f"{running} starts from a picture. Give --task and --image, or {bases} to draw from text.")
    return InputError(f"{running} can't do --task {task}. Use {bases}, or give --lora an adapter from finetune.py.")


def choose_for_sampling(
    base: Name | None, lora: Names, task: str | None, scale: float | Sequence[float] | None = None
) -> ModelSpec:
    spec = choose(base, lora or default_adapter(base, task), None, scale)
    if task not in spec.tasks:
        raise refuse_task(spec, task)
    if task and spec.layout.stage == 1 and spec.base.kind == "flux-kontext":  # it has stage 2's layout, with T_c = 1
        return replace(spec, layout=replace(spec.layout, offsets=(0,), context_offset=1))
    if spec.base.kind == "flux-fill":
        return replace(spec, layout=replace(spec.layout, offsets=(0,)))
    return spec


def choose_for_training(base: str | None, lora: str | None, stage: int, device: str | None = None) -> ModelSpec:
    """`device` is the flag's value."""
    afresh = lora is None
    if stage == 2 and afresh and base in (None, "nano"):
        lora = str(BUNDLED_ADAPTERS[1])
    spec = choose(base, lora, stage)
    if spec.base.kind == "flux-fill":
        raise InputError(f"{spec.base.name} takes a mask at every step, and is not trained here. Use --base flux-dev.")
    if stage == 2 and afresh and not spec.adapter and spec.base.kind != "flux-kontext":
        raise InputError("stage 2 continues an adapter. Give --lora your stage-1 run, or none to start afresh.")
    if spec.layout.stage > stage:
        raise InputError(f"{lora} is a stage-2 adapter. Continue it with finetune.py.")
    device_for(spec.base, device)
    return spec


def device_for(base: Base, name: str | None) -> torch.device:
    """The named device, or the best one. A driver that is too old for torch leaves only the CPU, without an error."""
    device = pick_device(name)
    if base.large and device.type == "cpu" and name is None:
        raise InputError(
            f"torch {torch.__version__} finds no GPU, and {base.name} takes hours for one picture on a CPU. Check "
            "the GPU's driver against torch's build, or give --device cpu to go on."
        )
    return device


def is_trained_on(adapter: Adapter, base: Base) -> bool | None:
    """None if that can't be told, as for a foreign LoRA."""
    if adapter.base_fingerprint:
        return adapter.base_fingerprint == base.fingerprint
    if adapter.base is None:
        return None
    if (public_base(adapter.base) or adapter.base) == (public_base(base.name) or base.name):
        return True
    if local_path(adapter.base) and open_base(adapter.base).fingerprint == base.fingerprint:
        return True
    return None  # a name alone proves no difference


def adapter_factors(spec: ModelSpec, model: Canvas360, log: Log) -> Factors:
    """All adapters as one. FLUX.1's variants descend from one model, and share adapters. Other bases do not."""
    factors = [adapter.factors_for(model) for adapter in spec.adapters]
    base = spec.base
    for adapter in spec.adapters:
        same = is_trained_on(adapter, base)
        origin = adapter.base if adapter.base not in (None, base.name) else "another base"
        if same is False and (base.large or base.kind in ("flux-kontext", "flux-fill")):
            log(f"{adapter.name} was trained on {origin}, not {base.name}. FLUX.1's variants can share adapters.")
        elif same is False:
            raise InputError(
                f"{adapter.path} was trained on {origin}, and {base.name} has other weights. "
                "Give --base the one that it was trained on."
            )
        elif same is None and adapter.base:
            log(f"{adapter.name} was trained on {origin}, and {base.name} may have other weights.")
    return stack(factors)


def sampling_layout(spec: ModelSpec, height: int | None, padding: str | None) -> Layout:
    if padding not in (None, *PADDINGS):
        raise InputError(f"--padding should be one of {', '.join(PADDINGS)}, not {padding}")
    layout = spec.layout
    return replace(layout, height=layout.height if height is None else height, padding=padding or layout.padding)


def precision_name(precision: str | torch.dtype | None, device: torch.device) -> str:
    for name, dtype in DTYPES.items():
        if (precision or sampling_precision(device)) in (name, dtype):
            return name
    raise InputError(f"--precision should be one of {', '.join(DTYPES)}, not {precision}")


def load_for_sampling(
    spec: ModelSpec, layout: Layout, device: torch.device, precision: str, memory: float | None, log: Log = print0
) -> Canvas360:
    for adapter in spec.adapters:
        adapter.factors  # noqa: B018  # a public one is downloaded now, so that a fault in it shows before the base's
    model = load_base(spec.base, layout)
    model.guidance = spec.guidance
    place_on_device(model, adapter_factors(spec, model, log), device, DTYPES[precision], memory)
    return model.requires_grad_(False)


def load_model(
    base: Name | None = None,
    lora: Names = None,
    *,
    stage: int | None = None,
    height: int | None = None,
    padding: str | None = None,
    device: str | None = None,
    precision: str | torch.dtype | None = None,
    memory: float | None = None,
) -> Canvas360:
    """The bare model, for work in tensors. With no arguments, this is nano with its adapter for `stage`, or 1."""
    spec = choose_for_sampling(base, lora, task_of_stage(base, lora, stage))
    where = device_for(spec.base, device)
    layout = sampling_layout(spec, height, padding)
    return load_for_sampling(spec, layout, where, precision_name(precision, where), memory)


def task_of_stage(base: Name | None, lora: Names, stage: int | None) -> str | None:
    """One task that stands for the stage, where all of them are run alike. With no `stage`, it is the model's own."""
    if stage is None:
        tasks = choose(base, lora, None).tasks
        return tasks[0] if tasks else "inpaint"
    return "edit" if stage == 2 else None


def load_for_training(
    spec: ModelSpec, layout: Layout, recipe: Recipe, device: torch.device, memory: float | None = None
) -> Canvas360:
    """Only the LoRA trains. It starts from the chosen adapter, with new layers for the targets that it lacks."""
    if spec.adapter and not all(name.startswith("dit.") for name in spec.adapter.factors):
        raise InputError(f"{spec.adapter.path} adapts a text encoder. Training starts only from a LoRA of the DiT.")
    model = load_base(spec.base, layout)
    started = adapter_factors(spec, model, print0)
    torch.manual_seed(seed_for(recipe.seed, "lora"))  # the same on every rank
    factors = {f"dit.{name}": pair for name, pair in new_factors(model.dit, recipe.targets, recipe.rank).items()}
    place_on_device(model, factors | started, device, DTYPES[recipe.precision], memory, recipe)
    return model
