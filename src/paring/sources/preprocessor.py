"""An image processor's settings as steps that need only Pillow. They count only if they give its very pixels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from paring.errors import InputError
from paring.serve.images import PIXELS, ImageInputs

_PROBE_SHAPES = ((301, 417), (150, 97))
_USUAL_CROP_SHARE = 224 / 256


def read_preprocessor(processor: Any) -> ImageInputs:
    generator = np.random.default_rng(0)
    probes = [Image.fromarray(generator.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in _PROBE_SHAPES]
    wanted = [np.asarray(processor(probe, return_tensors="np")[PIXELS][0]) for probe in probes]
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


def _readings(processor: Any, size: tuple[int, int]) -> Iterator[ImageInputs]:
    """Processors differ in what their `size` means."""

    def setting(name: str, switch: str, otherwise: float) -> Any:
        return np.broadcast_to(getattr(processor, name) if getattr(processor, switch, False) else otherwise, 3)

    spread = setting("image_std", "do_normalize", 1.0)
    gain = (setting("rescale_factor", "do_rescale", 1.0) / spread).tolist()
    shift = (-setting("image_mean", "do_normalize", 0.0) / spread).tolist()
    resizes: list[int | tuple[int, int] | None] = [size, None]
    if edge := processor.size.get("shortest_edge"):
        resizes += [edge, int(edge / (getattr(processor, "crop_pct", None) or _USUAL_CROP_SHARE))]
    if height := processor.size.get("height"):
        resizes.append((height, processor.size.get("width")))
    flipped = bool(getattr(processor, "do_flip_channel_order", False))
    for resize in resizes:
        yield ImageInputs(resize, int(processor.resample), size, gain, shift, flipped)
