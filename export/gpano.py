"""XMP metadata: the GPano tags that make viewers show a picture as a sphere, and how it was generated."""

import json
from html import escape
from typing import Any

# A JPEG holds 65,504 bytes of XMP, and one character can take twelve.
MAX_PROMPT_CHARACTERS = 5000


def panorama_xmp(width: int, height: int, settings: dict[str, Any]) -> bytes:
    tags = {
        "GPano:ProjectionType": "equirectangular",
        "GPano:UsePanoramaViewer": "True",
        "GPano:FullPanoWidthPixels": width,
        "GPano:FullPanoHeightPixels": height,
        "GPano:CroppedAreaImageWidthPixels": width,
        "GPano:CroppedAreaImageHeightPixels": height,
        "GPano:CroppedAreaLeftPixels": 0,
        "GPano:CroppedAreaTopPixels": 0,
        "GPano:PoseHeadingDegrees": 0,
        "Canvas360:Settings": json.dumps(settings),  # as JSON, a prompt may hold what XML can't
    }
    attributes = " ".join(f'{name}="{escape(str(value))}"' for name, value in tags.items())
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description rdf:about="" xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" '
        f'xmlns:Canvas360="urn:canvas360:1/" {attributes}/></rdf:RDF></x:xmpmeta>'
    ).encode()
