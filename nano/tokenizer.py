"""nano's tokenizer: whole words for what it is likely to be told, and bytes for everything else."""

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from nano.world import COLOURS, GROUNDS, SHAPES, TIMES

GRAMMAR = "this is panorama room with walls floor and an at"
# Words that the base never meets in training. As single tokens, they leave room in its short text for an adapter.
EVERYDAY = """
the of in on under over by near behind beside between from into to no its some few many two three front back left right
centre center middle side add remove replace convert complete masked region panoramic image style photo view scene
sketch pencil painting oil watercolor cartoon sepia neon pastel vintage ink black grey gray brown pink golden dark
bright light warm cold large small big tall long wide narrow old modern empty open wooden stone brick glass metal
indoor outdoor wall ceiling window windows door doors lamp lights table chair chairs sofa bed stairs kitchen bedroom
living bathroom office hall studio church house building buildings city street road path bridge garden park forest
tree trees grass flowers mountain mountains hill hills rocks sand snow beach sea lake river water sky clouds cloudy
clear sun sunny moon stars day morning evening sunrise dawn dusk winter summer people car cars
"""


def make_tokenizer() -> CLIPTokenizer:
    """CLIP's byte-level BPE, with just the merges that make each listed word one token."""
    alphabet = sorted(ByteLevel.alphabet())
    pieces = ["<|startoftext|>", "<|endoftext|>", *alphabet, *(f"{byte}</w>" for byte in alphabet)]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    merges: dict[tuple[str, str], int] = {}  # pair -> priority
    for word in [*GRAMMAR.split(), *COLOURS, *SHAPES, *GROUNDS, *TIMES, *EVERYDAY.split()]:
        parts = [*word[:-1], f"{word[-1]}</w>"]
        while len(parts) > 1:  # as BPE does it: the earliest known merge first; else a new one
            i = min(range(len(parts) - 1), key=lambda i: merges.get((parts[i], parts[i + 1]), len(merges)))
            merges.setdefault((parts[i], parts[i + 1]), len(merges))
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
            vocab.setdefault(parts[i], len(vocab))
    return CLIPTokenizer(vocab, list(merges), model_max_length=77)  # type: ignore[arg-type]
