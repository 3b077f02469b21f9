"""One HTML page to look around a panorama in. It holds the picture, and needs no network."""

import base64
import io
from html import escape
from pathlib import Path
from string import Template

from torch import Tensor

from atomic import replacing
from images import to_image

OPENING_YAW = {"front": 0, "seam": 180}


def save_viewer(panorama: Tensor, title: str, opening: str, path: Path) -> None:
    png = io.BytesIO()
    to_image(panorama).save(png, "PNG")
    page = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=escape(title), yaw=OPENING_YAW[opening], png=base64.b64encode(png.getvalue()).decode()
    )
    with replacing(path) as file:
        file.write(page.encode())
