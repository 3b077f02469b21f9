"""A user's data set: a folder with `metadata.jsonl`, or with a .txt caption beside each picture."""

import json
import random
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from depth import CLIP_METRES, depth_to_picture
from depth_files import read_depth
from devices import rank
from errors import InputError
from images import FORMATS, read_panorama
from seeds import seed_for

Item = TypeVar("Item")
# Listed so that they are refused by name, not passed over.
OTHER_PICTURES = (".avif", ".bmp", ".dng", ".exr", ".gif", ".hdr", ".heic", ".heif", ".insp", ".jxl")
MAX_FAULTS_SHOWN = 50


class Row(NamedTuple):
    file_name: str
    caption: str
    scene: str | None = None
    depth_file_name: str | None = None


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 (it holds zero bytes). Save it as UTF-8.")
    return text


def make_row(where: str, values: Any) -> Row:
    if not isinstance(values, dict):
        raise InputError(f"{where} is not a JSON object")
    for key in Row._fields:
        if not isinstance(values.get(key), str | None):
            raise InputError(f"{where}: {key} should be text")
    name, caption, scene, depth = ((values.get(key) or "").strip() for key in Row._fields)
    if not name or not caption:
        raise InputError(f"{where} has no {'caption' if name else 'file_name'}")
    return Row(
        name.replace("\\", "/"), " ".join(caption.split()), scene.lower() or None, depth.replace("\\", "/") or None
    )


class ImageFolder:
    def __init__(self, folder: Path, height: int, depth: bool, depth_scale: float | None = None) -> None:
        """Reads every file once, and names the bad ones together, before any training starts."""
        self.folder, self.height, self.depth, self.depth_scale = folder, height, depth, depth_scale
        self.faults: list[str] = []
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        self.rows = self.from_metadata() if (folder / "metadata.jsonl").exists() else self.from_pairs()
        if depth and (lacking := [row.file_name for row in self.rows if not row.depth_file_name]):
            raise InputError(
                f"{folder}: {len(lacking)} of {len(self.rows)} panoramas have no depth (the first is {lacking[0]}). "
                "Either add --no-depth to train on RGB alone, or estimate depth (the paper uses DAP) "
                "and give each row of metadata.jsonl a depth_file_name and a scene, indoor or outdoor."
            )
        with ThreadPoolExecutor(4) as pool:  # no more, as a camera's file can take a gigabyte to decode
            checks = pool.map(self.check, range(len(self.rows)))
            self.faults += filter(
                None, tqdm(checks, "checking files", len(self.rows), leave=False, disable=rank() > 0 or None)
            )
        if self.faults:
            shown, hidden = self.faults[:MAX_FAULTS_SHOWN], len(self.faults) - MAX_FAULTS_SHOWN
            raise InputError(
                "\n  ".join([f"{folder} has bad rows:", *shown, *([f"and {hidden} more"] if hidden > 0 else [])])
            )
        if not self.rows:
            raise InputError(f"{folder} holds no panoramas")

    def collect(self, read: Callable[[Item], Row], items: Iterable[Item]) -> list[Row]:
        rows = []
        for item in items:
            try:
                rows.append(read(item))
            except InputError as error:
                self.faults.append(str(error))
        return rows

    def from_metadata(self) -> list[Row]:
        path = self.folder / "metadata.jsonl"
        lines = read_text(path).split("\n")

        def read(index: int) -> Row:
            where = f"{path}, line {index + 1}"
            try:
                values = json.loads(lines[index])
            except ValueError as error:
                raise InputError(f"{where} is not JSON: {error}") from error
            return make_row(where, values)

        return self.collect(read, (index for index, line in enumerate(lines) if line.strip()))

    def from_pairs(self) -> list[Row]:
        names = sorted(path.relative_to(self.folder) for path in self.folder.rglob("*"))
        names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
        captions = {name.with_suffix(""): self.folder / name for name in names if name.suffix.lower() == ".txt"}

        def read(name: Path) -> Row:
            if not (caption := captions.get(name.with_suffix(""))):
                raise InputError(f"{self.folder / name} has no caption: {name.stem}.txt is missing")
            return make_row(str(caption), {"file_name": name.as_posix(), "caption": read_text(caption)})

        pictures = [name for name in names if name.suffix.lower() in (*FORMATS, *OTHER_PICTURES)]
        return self.collect(read, (name for name in pictures if not name.name.endswith(".depth.png")))

    def check(self, row: int) -> str | None:
        try:
            self.pictures(row)
        except InputError as error:
            return str(error)
        return None

    def __len__(self) -> int:
        return len(self.rows)

    def identity(self) -> str:
        return f"{len(self)} panoramas, fingerprint {seed_for(repr(self.rows), repr(self.depth_scale)):016x}"

    def caption(self, row: int, rng: random.Random) -> str:
        return self.rows[row % len(self)].caption  # validation uses the last rows, which also train

    def pictures(self, row: int) -> Tensor:
        name, _, scene, depth_name = self.rows[row % len(self)]
        rgb = read_panorama(self.folder / name, self.height)
        if not (self.depth and depth_name):
            return rgb[None]
        if scene not in CLIP_METRES:
            raise InputError(
                f"{self.folder / name} needs a scene, indoor or outdoor, to scale its depth; it has {scene}"
            )
        return torch.stack(
            [rgb, depth_to_picture(read_depth(self.folder / depth_name, self.height, scene, self.depth_scale), scene)]
        )
