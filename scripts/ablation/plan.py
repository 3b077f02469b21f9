"""What the ablations compare: the flags of each run, and the ways in which it is sampled."""

from typing import NamedTuple

from nano.judge import HEIGHT

# nano's base has learnt where a panorama of its own size wraps. At this one it has to find out, as FLUX does.
NEW_HEIGHT = 96


class Sampler(NamedTuple):
    padding: str | None = None  # None: as trained
    average_ghosts: bool = True  # if not, their velocities are dropped
    turn: bool = False  # the latent, by a different yaw at each step


class Run(NamedTuple):
    stage: int
    flags: str  # of pretrain.py or finetune.py
    start: str | None = None  # the run whose adapter it continues
    height: int = HEIGHT


RUNS = {
    # Figure 10. They have no depth, as in Table 7
    "none": Run(1, "--padding none --no-depth", height=NEW_HEIGHT),
    "copy": Run(1, "--padding copy --no-depth", height=NEW_HEIGHT),
    "velocity": Run(1, "--padding velocity --no-depth", height=NEW_HEIGHT),
    # Table 7's ladder
    "baseline": Run(1, "--padding none --no-depth"),
    "depth": Run(1, "--padding none --depth-offset 0 --sim-weight 0"),
    "offset": Run(1, "--padding none --sim-weight 0"),
    "sim": Run(1, "--padding none"),
    # Figure 9. Both have stage 1's learning rate
    "full": Run(1, ""),
    "from-stage-1": Run(2, "--lr 0.002", start="full"),
    "from-base": Run(2, "--lr 0.002"),
}
COMPLETION = {"inpaint": 1, "outpaint": 1}  # stage 2's tasks: those of Figure 9

# Every stage-1 run is sampled as trained. These are sampled in more ways.
MORE_SAMPLERS = {
    "none": {"turned": Sampler(turn=True), "ghosts-added": Sampler("velocity")},
    "velocity": {"ghosts-dropped": Sampler(average_ghosts=False), "turned": Sampler(turn=True)},
}
