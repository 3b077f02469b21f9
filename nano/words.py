"""The words that nano's bundled adapters were trained on, for telling users."""

import re

from nano import wording
from nano.styles import STYLES
from nano.world import COLOURS, GROUNDS, SHAPES, TIMES

GRAMMAR = """a an the this one single two 2 both pair of at empty is panorama room wall walls floor ceiling sky
complete masked region convert panoramic image into style"""
DRAWS = (
    f"It draws rooms and landscapes ({', '.join(GROUNDS)}; at {', '.join(TIMES)}) with up to two objects "
    f"({', '.join(SHAPES)}) in {', '.join(COLOURS)}."
)
EDITS = f"It adds, removes and replaces objects, and knows the styles {', '.join(STYLES)}."


def words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def unknown_words(prompt: str) -> list[str]:
    """Words that training had only as noise, such as "big", mean nothing to nano, and so count as unknown."""
    phrases = [GRAMMAR, *COLOURS, *GROUNDS, *SHAPES, *TIMES, *STYLES, *wording.WALLS, *wording.FRAMES]
    phrases += [*wording.REPLACEMENTS, *wording.RECOLOURINGS, *wording.EDIT_FRAMES]
    for table in (wording.SYNONYMS, wording.SIDE_WORDS, wording.EDIT_VERBS):
        phrases += [phrase for alike in table.values() for phrase in alike]
    known = set(words_in(re.sub(r"{\w*}", "", " ".join(phrases))))
    known |= {word + ending for word in known for ending in ("s", "es")}
    return [word for word in dict.fromkeys(words_in(prompt)) if word not in known]
