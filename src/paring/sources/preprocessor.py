"""An image processor's settings as steps that need only Pillow. They count only if they give its very pixels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paring.errors import InputError
from paring.serve.images import PIXELS, ImageInputs

_PROBE_SHAPES = ((301, 417), (150, 97))
_USUAL_CROP_SHARE = 224 / 256


def read_preprocessor(processor: Any) -> ImageInputs:
    generator = np.random.default_rng(0)
    probes = [Image.fromarray(generator.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in _PROBE_SHAPES]
    wanted = [_pixels(processor, probe) for probe in probes]
    if wanted[0].shape == wanted[1].shape and len(wanted[0]) == 3:
        for inputs in _readings(processor, wanted[0].shape[1:]):
            if all(
                np.allclose(inputs.pixels(probe), pixels, atol=1e-4)
                for probe, pixels in zip(probes, wanted, strict=True)
            ):
                return inputs
    raise InputError(
        f"{type(processor).__name__} does more than resize, crop to one size and normalise. "
        "Give the data as arrays of preprocessed pixels."
    )


def _pixels(processor: Any, image: Image.Image) -> NDArray[np.float32]:
    return np.asarray(processor(image, return_tensors="np")[PIXELS][0])


def _readings(processor: Any, size: tuple[int, int]) -> Iterator[ImageInputs]:
    """Processors differ in what their `size` means."""
    flipped = bool(getattr(processor, "do_flip_channel_order", False))
    # However it rescales and normalises, black and white show the line that it all comes to.
    plain = (Image.new("RGB", _PROBE_SHAPES[0], colour) for colour in ("black", "white"))
    black, white = (_pixels(processor, image)[:: -1 if flipped else 1, size[0] // 2, size[1] // 2] for image in plain)
    gain, shift = ((white.astype(float) - black) / 255).tolist(), black.tolist()
    resizes: list[int | tuple[int, int] | None] = [size, None]
    if edge := processor.size.get("shortest_edge"):
        resizes += [edge, int(edge / (getattr(processor, "crop_pct", None) or _USUAL_CROP_SHARE))]
    if height := processor.size.get("height"):
        resizes.append((height, processor.size.get("width")))
    for resize in resizes:
        yield ImageInputs(resize, int(processor.resample), size, gain, shift, flipped)
