"""The many ways to say one description or edit: any order, common synonyms, and words that mean nothing to nano.

A sentence is a frame with slots. The `HELD_OUT` frames are for measuring: training never sees them, nor the words
that set them apart.
"""

import random
import re
from collections.abc import Callable, Sequence
from functools import cache

from tokenizers import Tokenizer

from nano import NANO
from nano.descriptions import Description, Named
from nano.world import COLOURS, SHAPES, with_article

SYNONYMS = {
    "ball": ("sphere", "orb"),
    "box": ("cube", "cube", "block", "crate"),
    "pillar": ("column", "cylinder", "pole"),
    "purple": ("violet",),
    "room": ("hall", "bedroom", "living room", "office", "studio", "kitchen", "interior"),
    "floor": ("carpet", "ground"),
    "lawn": ("meadow", "park", "garden", "grass landscape", "green lawn", "grassy plain"),
    "field": ("prairie", "wheat field", "savanna"),
    "desert": ("sand desert", "beach", "desert landscape", "sandy plain"),
    "glacier": ("snow landscape", "winter landscape", "snowy plain", "ice sheet"),
    "at noon": ("at midday", "by day", "on a sunny day", "in daylight"),
    "at sunset": ("at dusk", "in the evening", "at sunrise", "at dawn"),
    "at night": ("at midnight", "under the moon", "by night", "in the dark"),
    "sketch": ("pencil", "pencil sketch", "drawing"),
    "sepia": ("vintage", "old photo"),
    "cartoon": ("comic",),
}
SIDE_WORDS = {
    "left": ("on the left", "on the left", "to the left", "on my left", "at left", "on the left side"),
    "right": ("on the right", "on the right", "to the right", "on my right", "at right", "on the right side"),
    "front": ("in front", "in the center", "in the centre", "ahead"),
    "behind": ("behind", "behind me"),
}
WALLS = ("{} walls", "{} walls", "{} walls", "{} wall", "walls painted {}", "walls in {}")
FLOORS = ("{a_colour} {floor}", "{a_colour} {floor}", "{a_colour} {floor}", "{colour} {floor}", "a floor in {colour}")
ADJECTIVES = ("big", "small", "large", "bright", "tall", "shiny", "nice", "simple", "modern", "old", "little")
FILLERS = """of some very just now here there also all view scene photo picture image panorama 360 render beautiful
realistic quiet calm wide open clean lovely okay hi then only really good high quality detailed ! : ( ) " where which
showing holding including around near by to is are its would should will want need like try next again first quickly
simply nicely maybe great cool hello hey sure well done me it my our your thing stuff and but so from at , , ? -"""

# {head} is "a yellow room", and {all} its other parts and its objects. {setting} has all but the {things}.
FRAMES = (
    *["{head} with {all}"] * 6,
    *["{things} in {setting}"] * 3,
    "{head}, {all}",
    "{head} and {all}",
    "{head} containing {all}",
    "{head} {filler} {all}",
    "{head} {filler} {filler} {all}",
    "{all}, {head}",
    "{all} in {head}",
    "{things} on {setting}",
    "{things} standing in {setting}",
    "{things} {filler} {setting}",
    "{things}, {setting}",
    "{setting}. there is {things}",
    "{setting} {filler} {things}",
    "{filler} {filler} {things} in {setting}",
    "there is {things} in {setting}",
    "in {setting}, {things}",
    "a photo of {head} with {all}",
)
EDIT_VERBS = {
    "add": ("add", "add", "add", "put", "place", "insert"),
    "remove": ("remove", "remove", "delete", "delete", "erase", "get rid of", "take away", "take out"),
}
REPLACEMENTS = (
    *["replace {old} with {new}"] * 4,
    "replace {old} by {new}",
    "swap {old} for {new}",
    "change {old} to {new}",
    "change {old} into {new}",
    "turn {old} into {new}",
)
RECOLOURINGS = ("make {old} {colour}", "paint {old} {colour}", "turn {old} {colour}")
EDIT_FRAMES = (
    *["{edit}"] * 6,
    "please {edit}",
    "{edit}, please",
    "can you {edit}?",
    "{edit} in the scene",
    "{filler} {edit} {filler}",
    "{filler} {filler} {edit}",
    "{edit} {filler} {filler}",
    "{filler} {edit}",
    "{edit} {filler}",
    "{edit}, {filler}",
    "{edit}, {filler} {filler}",
    "{filler}, {edit}",
)
HELD_OUT = ("{head} that has {all}", "{things} inside {setting}", "we see {things} in {setting}", "{setting}; {things}")
HELD_OUT_EDITS = ("could you {edit}", "{edit} for us", "kindly {edit}", "{edit}, thanks")

LETTERS = re.sub("[^a-z]", "", FILLERS)  # about as common as in English
NOT_MADE_UP = " ".join([*HELD_OUT, *HELD_OUT_EDITS, *COLOURS, *SHAPES])
MAX_TOKENS = 25  # of T5's 32, after its two marks and a task's five words


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(NANO / "tokenizer_2" / "tokenizer.json"))


@cache
def token_count(word: str) -> int:
    return len(tokenizer().encode(word, add_special_tokens=False))


def that_fits(draw: Callable[[], str]) -> str:
    """A word that the tokenizer lacks is spelt out, and a caption that was cut short would leave an object unnamed."""
    while True:
        words = draw()
        if sum(map(token_count, words.split())) <= MAX_TOKENS:
            return words


def synonym(word: str, rng: random.Random) -> str:
    return rng.choice(SYNONYMS[word]) if word in SYNONYMS and rng.random() < 0.4 else word


def noun_phrase(thing: Named, rng: random.Random, article: str = "a") -> str:
    """`article` is "a", "the", "two" or "both"."""
    noun = synonym(thing.shape, rng)
    if article in ("two", "both"):
        noun += "es" if noun.endswith("x") else "s"
    words = [
        rng.choice(ADJECTIVES) if rng.random() < 0.08 else None,
        thing.colour and synonym(thing.colour, rng),
        noun,
        thing.side and rng.choice(SIDE_WORDS[thing.side]),
    ]
    phrase = " ".join(filter(None, words))
    choices = {
        "a": [*[with_article(phrase)] * 8, f"one {phrase}", f"a single {phrase}", phrase],
        "the": [*[f"the {phrase}"] * 8, f"this {phrase}", phrase],
        "two": [*[f"two {phrase}"] * 4, f"2 {phrase}", f"a pair of {phrase}"],
        "both": [f"the {phrase}", f"both {phrase}", f"the two {phrase}"],
    }
    return rng.choice(choices[article])


def noun_phrases(things: Sequence[Named], rng: random.Random) -> list[str]:
    if len(things) == 2 and things[0] == things[1] and rng.random() < 0.9:
        return [noun_phrase(things[0], rng, "two")]
    return [noun_phrase(thing, rng) for thing in things]


def listed(parts: Sequence[str], rng: random.Random) -> str:
    """In any order."""
    *first, last = rng.sample(parts, len(parts))
    comma, conjunction = rng.choices(
        [(", ", " and "), (", ", ", "), (" and ", " and "), (", ", ", and ")], [6, 2, 1, 1]
    )[0]
    return comma.join(first) + conjunction + last if first else last


def place_phrases(said: Description, rng: random.Random) -> tuple[str, list[str]]:
    """The head, such as "a yellow room" or "a desert at night", and the place's other parts."""
    head = synonym(said.place or "", rng)
    parts = []
    if said.walls and rng.random() < 0.35:
        head = f"{synonym(said.walls, rng)} {head}"
    elif said.walls:
        parts.append(rng.choice(WALLS).format(synonym(said.walls, rng)))
    if said.floor:
        colour = synonym(said.floor, rng)
        parts.append(
            rng.choice(FLOORS).format(colour=colour, a_colour=with_article(colour), floor=synonym("floor", rng))
        )
    if said.time:
        head = f"{said.time} {head}" if rng.random() < 0.1 else f"{head} {synonym(f'at {said.time}', rng)}"
    elif rng.random() < 0.08:
        head = f"{rng.choice(ADJECTIVES)} {head}"
    return rng.choices([with_article(head), f"the {head}", head], [8, 1, 1])[0], parts


def filler(rng: random.Random) -> str:
    """Half are made up. A word that the tokenizer lacks is spelt out, and its letters must not pass for a noun's."""
    word = "".join(rng.choices(LETTERS, k=rng.randint(2, 6)))
    return word if rng.random() < 0.5 and word not in NOT_MADE_UP else rng.choice(FILLERS.split())


def fill_in(frame: str, rng: random.Random, **slots: str) -> str:
    sentence = re.sub("{filler}", lambda _: filler(rng), frame).format(**slots)
    return sentence + "." if rng.random() < 0.15 else sentence


def word_description(said: Description, rng: random.Random, frames: Sequence[str] = FRAMES) -> str:
    def draw() -> str:
        things = noun_phrases(said.things, rng)
        if said.place is None:
            return listed(things, rng) if things else ""
        time_apart = said.time and rng.random() < 0.25  # "a lawn with a ball at night"
        head, parts = place_phrases(said._replace(time=None) if time_apart else said, rng)
        setting = f"{head} with {listed(parts, rng)}" if parts else head
        if things:
            slots = {
                "head": head,
                "setting": setting,
                "things": listed(things, rng),
                "all": listed(parts + things, rng),
            }
            sentence = fill_in(rng.choice(frames), rng, **slots)
        else:
            sentence = setting.replace("a room", "an empty room") if rng.random() < 0.3 else setting
        if time_apart:
            time = synonym(f"at {said.time}", rng)
            sentence = f"{sentence.rstrip('.')} {time}" if rng.random() < 0.7 else f"{time}, {sentence}"
        return sentence

    return that_fits(draw)


def word_edit(
    old: Sequence[Named], new: Sequence[Named], rng: random.Random, frames: Sequence[str] = EDIT_FRAMES
) -> str:
    """The objects `old` go and the objects `new` come: a removal, an addition or a replacement."""

    def draw() -> str:
        going = noun_phrase(old[0], rng, "the" if len(old) == 1 else "both") if old else ""
        coming = listed(noun_phrases(new, rng), rng) if new else ""
        if not (old and new):
            edit = f"{rng.choice(EDIT_VERBS['add' if new else 'remove'])} {going or coming}"
        elif old[0].shape == new[0].shape and new[0].colour and rng.random() < 0.5:
            edit = rng.choice(RECOLOURINGS).format(old=going, colour=new[0].colour)
        else:
            edit = rng.choice(REPLACEMENTS).format(old=going, new=coming)
        return fill_in(rng.choice(frames), rng, edit=edit)

    return that_fits(draw)
