"""Finding and opening images: in a folder, named in a table, as bytes, or already open."""

import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageOps

from paring.data import limits
from paring.errors import InputError, first_line

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm", ".heic")
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
_THUMBNAIL = 16


@dataclass(frozen=True)
class Picture:
    """An image that is decoded only when it is needed."""

    content: Path | bytes | Image.Image
    name: str

    def open(self, roughly: int | None = None) -> Image.Image:
        """Upright and in RGB, as transformers loads images. `roughly` allows a quicker, smaller decoding."""
        image = self.content
        try:
            if not isinstance(image, Image.Image):
                image = Image.open(io.BytesIO(image) if isinstance(image, bytes) else image, formats=_FORMATS)
            _check_size(*image.size)
            if roughly and image is not self.content:
                image.draft(None, (roughly, roughly))
            image.load()
            image = ImageOps.exif_transpose(image) if image.getexif() else image
            return image if image.mode == "RGB" else _in_8_bits(image).convert("RGB")
        except Image.DecompressionBombError as error:
            raise InputError(
                f"The image {self.name} is over the limit of {limits.MOST_PIXELS:,} pixels. Resize or remove it."
            ) from error
        except (OSError, ValueError, SyntaxError) as error:
            cause = "it is in no known image format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(
                f"The image {self.name} can't be read: {first_line(Exception(cause))}. Repair or remove it."
            ) from error

    def fingerprint(self) -> set[int]:
        """For each line of a thumbnail, where it gets lighter. Resizing or saving again changes few of them."""
        thumbnail = self.open(4 * _THUMBNAIL).convert("L").resize((_THUMBNAIL + 1, _THUMBNAIL), Image.Resampling.BOX)
        lines = np.asarray(thumbnail, int)
        rises = (np.diff(lines) > 0) @ 2 ** np.arange(_THUMBNAIL)
        return set(map(hash, enumerate(np.where(rises, rises, -lines[:, 0]).tolist())))


def _check_size(width: int, height: int) -> None:
    if width * height > limits.MOST_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > limits.MOST_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"it is {width:,} x {height:,} pixels, and the limit is one side {limits.MOST_ASPECT_RATIO} times the other"
        )


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper greys at 255. Those of 32 bits state no range, so their values tell it."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode.startswith("I;16") or values.max() > 255:
        values /= 257
    elif image.mode == "F" and values.max() <= 1:
        values *= 255
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def looks_like_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "bytes" in value or "path" in value  # as Hugging Face data sets store them
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).strip().lower().endswith(SUFFIXES)
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] in (3, 4)))
    return isinstance(value, bytes | bytearray | Image.Image)


def pictures(numbered: Iterable[tuple[int, Any]], folder: Path, origin: str) -> NDArray[np.object_]:
    """Each value comes after the number of its row, from 0. Paths among them are relative to `folder`."""
    return np.fromiter((_picture(value, folder, f"in row {row + 1} of {origin}") for row, value in numbered), object)


def _picture(value: Any, folder: Path, place: str) -> Picture:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | os.PathLike):
        name = os.fspath(value).strip()
        return Picture(folder / name.replace("\\", "/"), name)
    if not looks_like_image(value):
        raise InputError(f"There is no image {place}. Give a path or an image's bytes, or remove the row.")
    if isinstance(value, np.ndarray):
        value = Image.fromarray(value)
    return Picture(bytes(value) if isinstance(value, bytearray) else value, place)


def list_folder(folder: Path) -> pd.DataFrame:
    """The images in and below a folder, in order of their paths. Each one's top subfolder is its label."""
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    files = [file for file in files if not any(part.startswith((".", "__MACOSX")) for part in file.parts)]
    if not files:
        raise InputError(f"The folder {folder} holds no images ({', '.join(SUFFIXES[:4])}, ...).")
    labels = [file.parts[0] if file.parts[1:] else None for file in files]
    return pd.DataFrame({"image": [file.as_posix() for file in files], "label": labels})
