"""Which of ONNX Runtime's kernels runs each number format."""

from typing import Literal

from paring.ir.network import Network
from paring.ir.quantized import QuantizedLayer
from paring.serve.precision import Precision

WIDE_GROUPS, LOW_BIT_GROUPS = Precision(8, 8, 64), Precision(4, 8, 64)


def kernel(precision: Precision) -> Literal["int8", "4-bit groups", "8-bit groups", "float"]:
    """The runtime's 2-bit kernel, and its 8-bit one on float activations, can be far slower than float."""
    if precision.fixed_range:
        return "int8"
    if precision.group and precision.weight_bits <= 4:
        return "4-bit groups"
    return "8-bit groups" if precision.activation_bits == 8 else "float"


def kernel_bits(precision: Precision) -> int:
    """Of a weight in an integer kernel."""
    return 4 if kernel(precision) == "4-bit groups" else 8


def kernel_notes(network: Network) -> list[str]:
    notes = []
    for precision in (layer.precision for layer in network.find(QuantizedLayer).values()):
        bits, is_float = precision.weight_bits, kernel(precision) == "float"
        if is_float or bits < min(7, kernel_bits(precision)):
            wider = "float" if is_float else f"{kernel_bits(precision)}-bit"
            notes.append(
                f"{bits}-bit weights have no fast kernel here, so they run in the {wider} one with the same values. "
                f"They are widened on loading: they save disk, and no memory or time over {wider} weights."
            )
        if precision.activation_bits and precision.activation_bits < 8:
            notes.append(
                f"No CPU kernel takes {precision.activation_bits}-bit activations, so they run in a wider one with the "
                "same values. That is slower than 8 bits."
            )
    return list(dict.fromkeys(notes))
