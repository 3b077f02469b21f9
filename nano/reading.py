"""A loss that teaches nano's adapters to read. FLUX needs none, as its T5 has read the web.

nano's T5 knows one wording, and the flow loss says little about a prompt's words. So the text tokens that leave the
first block are taught directly. Each word of a small vocabulary has a channel there, and a fact such as "a new red
ball" is stated by a token in which all of its words are loud. With no picture, a caption costs a fortieth of a sample.
"""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from canvas360.prompts import TASKS
from flux_dit import FluxDiT
from nano.descriptions import Request
from nano.placing import SPOTS
from nano.styles import STYLES
from nano.world import COLOURS, GROUNDS, SHAPES, TIMES
from text import Text

ALONE = (*TASKS, *STYLES, "room", *GROUNDS, *TIMES)
WORDS = (*ALONE, "walls", "floor", "new", "old", "two", *SHAPES, *COLOURS, *SPOTS)  # a channel each
FACTS = [
    *product(ALONE),
    *product(["walls", "floor"], COLOURS),
    *product(["new", "old"], SHAPES),
    *product(["new", "old"], SHAPES, [*COLOURS, *SPOTS, "two"]),
    *product(["new", "old"], COLOURS, SPOTS),
]
FACT_WORDS = torch.tensor([[word in fact for word in WORDS] for fact in FACTS]).float()
LOUD = 3.0  # a word's channel, in standard deviations of its token
SHARPNESS = 3.0


def phrases(asked: Request) -> list[set[str | None]]:
    """Such as {"walls", "red"}, or {"new", "ball", "blue", "left"}. They are the same in any wording."""
    said = asked.said
    found = [{word} for word in (asked.task, asked.style, said.place, said.time)]
    found += [{"walls", said.walls}, {"floor", said.floor}]
    for role, things in (("new", said.things), ("old", asked.old)):
        found += [{role, *thing, "two" if things.count(thing) > 1 else None} for thing in things]
    return found


def true_facts(asked: Request) -> list[bool]:
    stated = phrases(asked)
    return [any(phrase.issuperset(fact) for phrase in stated) for fact in FACTS]


def fact_logits(text: Tensor) -> Tensor:
    """Text tokens [B, L, C] -> [B, facts]. A fact is stated if, in some one token, all of its words are loud."""
    words = F.layer_norm(text, text.shape[-1:])[..., : len(WORDS)]
    lacking = F.softplus(SHARPNESS * (LOUD / 2 - words)) @ FACT_WORDS.T.to(text.device)  # -log p(all are loud)
    log_p = -lacking.clamp(min=1e-5)
    return (log_p - (-log_p.expm1()).log()).logsumexp(1)


def reading_loss(text: Tensor, requests: Sequence[Request]) -> Tensor:
    truth = torch.tensor([true_facts(asked) for asked in requests]).to(text)
    return F.binary_cross_entropy_with_logits(fact_logits(text), truth, reduction="sum") / len(requests)


def read_alone(dit: FluxDiT, text: Text, t: Tensor) -> Tensor:
    """The text tokens [B, L, C] after the first block, with no picture beside them."""
    vec = dit.time_text_embed(t, t, text.pooled).detach()
    tokens = dit.context_embedder(text.tokens)
    unrotated = torch.tensor([1.0, 0.0], device=t.device)  # RoPE's cosine and sine at the id (0, 0, 0)
    return dit.transformer_blocks[0](tokens, tokens[:, :0], vec, unrotated)[0]
