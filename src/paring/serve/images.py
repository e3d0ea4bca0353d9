"""Images to the pixels that a model takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paring.data.rows import IMAGE_KEY, Rows
from paring.errors import InputError
from paring.serve.encoding import ArrayEncoder, ArrayInput, Encoded, Encoder, image_length
from paring.serve.session import Feed

PIXELS = "pixel_values"


@dataclass(frozen=True)
class ImageInputs:
    """Resize, crop the centre, then multiply and shift each channel."""

    resize: int | tuple[int, int] | None  # the shorter side, or (height, width)
    resample: int  # Pillow's number for the filter
    size: tuple[int, int]  # (height, width) of the crop
    gain: list[float]
    shift: list[float]
    reversed_channels: bool = False

    def pixels(self, image: Image.Image) -> NDArray[np.float32]:
        """(3, height, width)."""
        return self.scaled(self.cropped(image)[None])[0]

    def cropped(self, image: Image.Image) -> NDArray[np.uint8]:
        """(height, width, 3)."""
        if isinstance(self.resize, int):
            width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        else:
            height, width = self.resize or image.size[::-1]
        top, left = (height - self.size[0]) // 2, (width - self.size[1]) // 2
        image = image.resize((width, height), self.resample).crop((left, top, left + self.size[1], top + self.size[0]))
        return np.asarray(image)

    def scaled(self, crops: NDArray[np.uint8]) -> NDArray[np.float32]:
        """(rows, height, width, 3) to (rows, 3, height, width)."""
        pixels = crops.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        pixels *= np.array(self.gain, np.float32)[:, None, None]
        pixels += np.array(self.shift, np.float32)[:, None, None]
        return np.ascontiguousarray(pixels[:, ::-1]) if self.reversed_channels else pixels


class ImageEncoder(Encoder):
    inputs: ImageInputs

    def __init__(self, inputs: ImageInputs) -> None:
        self.inputs = inputs
        self.arrays = ArrayEncoder({PIXELS: ArrayInput("float32", [3, *inputs.size], None)})

    def made_up(self) -> Feed:
        return self.arrays.made_up()

    def __call__(self, rows: Rows) -> Encoded:
        """Arrays of floats are taken to be preprocessed already."""
        if not rows.is_images:
            encoded = self.arrays(rows)
            if (shape := encoded.feed([0])[PIXELS].shape[1:]) != (3, *self.inputs.size):
                raise InputError(f"The model takes images, or pixels shaped {(3, *self.inputs.size)}; got {shape}.")
            return encoded
        images = rows.inputs[IMAGE_KEY]

        def feed(chosen: Any) -> Feed:
            return {
                PIXELS: self.inputs.scaled(np.stack([self.inputs.cropped(image.open()) for image in images[chosen]]))
            }

        return Encoded(np.full(len(rows), image_length(self.inputs.size)), feed)
