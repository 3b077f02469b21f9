"""The experiment's design: its sizes, its runs, how each is sampled, and what decides each claim."""

from dataclasses import dataclass
from typing import NamedTuple

SEEDS = 4


@dataclass(frozen=True)
class Sizes:
    views: int = 4096  # perspective views, for the base
    base_steps: int = 1000
    base_batch: int = 128
    rooms: int = 1024  # panoramas for stage 1, and as many pairs for stage 2
    steps: int = 500  # of each stage
    batch: int = 16
    lr: float = 0.004
    samples: int = 256  # for each seed and sampler. Stage 2 draws half as many
    solver_steps: int = 28  # Appendix C


class Run(NamedTuple):
    stage: int
    flags: str = ""  # of pretrain.py or finetune.py
    start: str | None = None  # the run whose adapter it continues
    length: int = 1  # in multiples of Sizes.steps


RUNS = {
    # Figure 10
    "none": Run(1, "--no-depth --padding none"),
    "copy": Run(1, "--no-depth --padding copy"),
    "velocity": Run(1, "--no-depth"),
    # Table 3, with "velocity" as its baseline
    "depth": Run(1, "--depth-offset 0 --sim-weight 0"),
    "offset": Run(1, "--sim-weight 0"),
    "full": Run(1),
    # Figure 9
    "from-stage-1": Run(2, start="full"),
    "from-base": Run(2),
    "from-base-longer": Run(2, length=2),
}


class Sampler(NamedTuple):
    padding: str | None = None  # None: as trained
    average_ghosts: bool = True  # if not, their velocities are dropped
    turn: bool = False  # the latent, by a random yaw at each step
    wrap_vae: bool = True


# Every run is sampled as "plain": with Sampler(). These runs are sampled in more ways.
MORE_SAMPLERS = {
    "none": {
        "turned": Sampler(turn=True),
        "ghosts-added": Sampler(padding="velocity"),
    },
    "copy": {
        "turned": Sampler(turn=True),
    },
    "velocity": {
        "turned": Sampler(turn=True),
        "ghosts-dropped": Sampler(average_ghosts=False),
        "stock-vae": Sampler(wrap_vae=False),
    },
}


class Claim(NamedTuple):
    """That `treatment` is better than `control` by `measure`. Both are named as "run/sampler"."""

    text: str
    measure: str
    treatment: str
    control: str


PAPER_CLAIMS = [
    Claim("Velocity padding closes the seam better than copied columns", "seam_jump", "velocity/plain", "copy/plain"),
    Claim("Velocity padding closes the seam better than no padding", "seam_jump", "velocity/plain", "none/plain"),
    Claim("Depth, with its offset and L_sim, improves RGB's geometry", "floor_error", "full/plain", "velocity/plain"),
    Claim("The position offset prevents dark outputs", "dark", "offset/plain", "depth/plain"),
    Claim("L_sim improves the pictures further", "frechet", "full/plain", "offset/plain"),
    Claim("Stage 2 completes better from stage 1 than from the base", "psnr", "from-stage-1/plain", "from-base/plain"),
    Claim("It beats the base given twice the steps, too", "psnr", "from-stage-1/plain", "from-base-longer/plain"),
]
# Each switch is on by default. It goes off if it harms the pictures, or raises the seam jump to above 1.
SAMPLING_CLAIMS = [
    Claim("The wrapping VAE closes the seam", "seam_jump", "velocity/plain", "velocity/stock-vae"),
    Claim("Ghosts close it for an adapter that trained without them", "seam_jump", "none/ghosts-added", "none/plain"),
    Claim("Averaging each ghost with its twin closes it", "seam_jump", "velocity/plain", "velocity/ghosts-dropped"),
    Claim("Random yaw closes it, with no padding", "seam_jump", "none/turned", "none/plain"),
    Claim("Random yaw closes it, with copied columns", "seam_jump", "copy/turned", "copy/plain"),
    Claim("Random yaw closes it, with velocity padding", "seam_jump", "velocity/turned", "velocity/plain"),
    Claim("Random yaw improves the geometry", "floor_error", "velocity/turned", "velocity/plain"),
    Claim("Random yaw improves the object", "overlap", "velocity/turned", "velocity/plain"),
]
