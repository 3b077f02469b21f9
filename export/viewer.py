"""One HTML page to look around a panorama in. It holds the picture, and needs no network."""

import base64
import io
from html import escape
from pathlib import Path
from string import Template

from PIL import Image

from files.atomic import replacing
from images import resize_panorama

OPENING_YAW = {"front": 0, "seam": 180}
MAX_HEIGHT = 2048  # a texture 4096 wide works in every browser


def save_viewer(panorama: Image.Image, title: str, opening: str, path: Path) -> None:
    png = io.BytesIO()
    (panorama if panorama.height <= MAX_HEIGHT else resize_panorama(panorama, MAX_HEIGHT)).save(png, "PNG")
    page = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=escape(title), yaw=OPENING_YAW[opening], png=base64.b64encode(png.getvalue()).decode()
    )
    with replacing(path) as file:
        file.write(page.encode())
