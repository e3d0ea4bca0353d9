"""Choosing the number format of `compress`. Only a size budget leaves that open, and then trials decide it."""

from dataclasses import dataclass
from typing import Any

from paring.backends.backend import NumberFormats
from paring.ir.blocks import split_into_blocks
from paring.ir.network import Batch, Network
from paring.options import CompressOptions
from paring.passes.candidate import Candidate
from paring.passes.run import Run
from paring.passes.validation import Validation
from paring.quantization.bit_widths import BitWidths, as_asked, weight_bytes
from paring.quantization.stages import rounded
from paring.serve.precision import Precision
from paring.serve.session import file_megabytes

BITS_FOR_A_SIZE = (6, 4, 3, 2)  # they save only disk
_MOST_FLOOR_USED = 2.0  # by plain rounding, which calibrating and retraining then improve on


def choose_format(run: Run, options: CompressOptions, offered: NumberFormats, widest: Candidate) -> Precision:
    """For a size, the widest in which the whole model fits; or the narrowest that leaves room for pruning."""
    network, task, wide, usual = run.network, run.job.task, offered.widest, offered.fastest
    if not options.size:
        return usual
    blocks = split_into_blocks(network)
    other_bytes = 1e6 * file_megabytes(widest.file) - weight_bytes(network, as_asked(network, blocks, task, wide))
    formats: dict[int, BitWidths] = {}
    for bits in (wide.weight_bits, *BITS_FOR_A_SIZE):
        widths = as_asked(network, blocks, task, Precision(bits, 8, wide.group))
        formats[bits] = BitWidths(widths.layers, dict.fromkeys(widths.tables, 4))
        if other_bytes + weight_bytes(network, formats[bits]) <= 1e6 * options.size:
            break
    narrower = {bits: widths for bits, widths in formats.items() if bits < usual.weight_bits}
    if not narrower:
        return usual
    run.progress("Trying number formats")
    sample = run.sample[:2]
    if options.ray:  # its workers may have no GPU
        network, sample = (
            network.copy().cpu(),
            [{name: values.cpu() for name, values in batch.items()} for batch in sample],
        )
    used = floor_used_by_formats(Trials(network, sample, run.validation, narrower), options)
    # Pruning harms a language model far more than its narrowest weights do.
    usable = [bits for bits in narrower if task.generates or used.get(bits, _MOST_FLOOR_USED + 1) <= _MOST_FLOOR_USED]
    return Precision(min(usable), 8, wide.group) if usable else usual


@dataclass(frozen=True)
class Trials:
    """The objective. Each trial rounds the whole model to one format, and measures it on the validation set."""

    network: Network
    sample: list[Batch]
    validation: Validation
    formats: dict[int, BitWidths]

    def __call__(self, trial: Any) -> float:
        widths = self.formats[trial.suggest_categorical("bits", list(self.formats))]
        return min(1e6, self.validation.floor_used(rounded(self.network, widths, None, self.sample)))


def floor_used_by_formats(trials: Trials, options: CompressOptions) -> dict[int, float]:
    from paring.tuning.api import tune

    results = tune(trials, len(trials.formats), direction="minimize", seed=options.seed, ray=options.ray).results
    return {trial.params["bits"]: trial.value for trial in results.trials if trial.value is not None}
