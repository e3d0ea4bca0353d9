"""Choosing scales and offsets by least error, from what each part sees on sample data."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from paring.ir.feed_forward import feed_forward_layers
from paring.ir.layers import Add, Convolution, Layer, Linear, by_input, times_inputs
from paring.ir.network import Batch, Network
from paring.ir.quantized import QuantizedAdd, QuantizedLayer
from paring.ir.quantizers import ActivationQuantizer, token_gains
from paring.ir.recording import Call, modules_at, recording
from paring.ir.trace import operator
from paring.quantization.weights import spanning
from paring.serve.precision import Precision

_SAMPLES = 1536  # of each tensor
# A channel scale or a gain for each token takes more passes over the activations, so the error must be large without.
_ERROR_WORTH_SMOOTHING = 1e-3
_ERROR_AFTER_SMOOTHING = 0.5
_OUTPUT_ERROR_WORTH_CHANNEL_SCALES = 0.05
_STEPS_IN_AN_OCTAVE = 8
_LARGEST_BIAS_STEPS = 2**24


@dataclass(frozen=True)
class Seen:
    """Some of a tensor's values, and its extremes. Both are (any, channels)."""

    samples: Tensor
    extremes: Tensor
    count: int  # of all the values of a channel
    positions: int = 0  # the axes that follow the channels


@torch.no_grad()
def calibrate_network(
    network: Network, batches: Sequence[Batch], precisions: Mapping[str, Precision], plain: Collection[str] = ()
) -> None:
    """Replace these layers by integer ones, in place, with each weight rounded to the nearest integer.

    The weights of those in `plain` take no channel scale.
    """
    layers = network.find(Layer)
    ranged = [path for path, precision in precisions.items() if precision.fixed_range]
    sums = network.find(Add) if any(isinstance(layers[path], Convolution) for path in ranged) else {}
    inputs, outputs = _observe(network, [*ranged, *sums], batches)
    # The file shares the inputs of these among several layers, so it can't scale each token for one of them.
    routed = tuple(f"{path}." for path, branch in feed_forward_layers(network).items() if branch.experts)
    for path, precision in precisions.items():
        if path in inputs:
            is_shared = path.endswith(".expand") or path.startswith(routed)
            by_token = isinstance(layers[path], Linear) and not is_shared
            integer = calibrate(layers[path], precision, inputs[path], outputs[path], path in plain, by_token)
            network.set_submodule(path, integer)
        elif not precision.fixed_range:
            network.set_submodule(path, to_nearest(layers[path], precision))
    for path, total in sums.items():
        network.set_submodule(path, QuantizedAdd(total.relu, _output_quantizer(outputs[path])))
    share_quantizers(network)


def _observe(network: Network, paths: list[str], batches: Sequence[Batch]) -> tuple[dict[str, Seen], dict[str, Seen]]:
    """What goes into each part, and what comes out."""
    records: dict[tuple[str, int], list[Seen]] = defaultdict(list)
    generator = torch.Generator().manual_seed(0)

    def record(path: str, call: Call) -> None:
        for side, tensor in enumerate((call.input, call.output)):
            positions = 0 if isinstance(network.get_submodule(path), Linear) else tensor.ndim - 2
            values = tensor.movedim(-1 - positions, -1).reshape(-1, tensor.shape[-1 - positions])
            # An even spread, not a stride: a stride could meet the same position in every row.
            chosen = torch.randperm(len(values), generator=generator)[: _SAMPLES // len(batches) + 1]
            records[path, side].append(
                Seen(values[chosen], _coarse(torch.stack([values.amin(0), values.amax(0)])), len(values), positions)
            )

    with recording(modules_at(network, paths), record):
        for batch in batches if paths else ():
            network(**batch)
    sides: tuple[dict[str, Seen], dict[str, Seen]] = {}, {}
    for (path, side), seen in records.items():
        samples, extremes = torch.cat([part.samples for part in seen]), torch.cat([part.extremes for part in seen])
        sides[side][path] = Seen(samples.float(), extremes.float(), sum(part.count for part in seen), seen[0].positions)
    return sides


def _coarse(extremes: Tensor) -> Tensor:
    """A little farther out, on a grid. An exact extreme is one row's value, and the file would give it away."""
    exponents = (extremes.float().abs().log2() * _STEPS_IN_AN_OCTAVE).ceil() / _STEPS_IN_AN_OCTAVE
    return extremes.sign() * exponents.exp2()


def least_scale(bias: Tensor, input: ActivationQuantizer | None, output: ActivationQuantizer | None) -> Tensor:
    """(outputs, 1). A convolution's bias is counted in steps, and even a dead channel's must fit in 32 bits."""
    return (bias.abs() / input.scale() / _LARGEST_BIAS_STEPS if input and output else bias * 0).clamp(min=1e-20)[
        :, None
    ]


def with_channel_scale(layer: Layer, input: ActivationQuantizer | None) -> Tensor:
    """The weight that the integers stand for."""
    weight = layer.weight.detach()
    return (
        weight
        if input is None or input.channel_scale is None
        else times_inputs(weight, input.channel_scale, layer.form.groups)
    )


@torch.no_grad()
def to_nearest(
    layer: Layer,
    precision: Precision,
    input: ActivationQuantizer | None = None,
    output: ActivationQuantizer | None = None,
) -> QuantizedLayer:
    weight = with_channel_scale(layer, input).flatten(1)
    quantizer = spanning(weight, precision, least_scale(layer.bias, input, output))
    return QuantizedLayer(
        layer.form,
        precision,
        integers=quantizer.nearest(weight).reshape(layer.weight.shape),
        log_scale=quantizer.log_scale,
        zero=quantizer.zero,
        bias=layer.bias.clone(),
        input=input,
        output=output,
    )


@torch.no_grad()
def calibrate(
    layer: Layer, precision: Precision, inputs: Seen, outputs: Seen, plain: bool = False, by_token: bool = False
) -> QuantizedLayer:
    """The integer form of a layer whose activations have a fixed range."""
    output = _output_quantizer(outputs) if isinstance(layer, Convolution) else None
    even, error = _fit(layer, precision, inputs, None, output)
    # By the typical token, since a few can be huge.
    variance = (outputs.samples - outputs.samples.median(0).values).square().sum(1).median()
    if plain or error < _ERROR_WORTH_SMOOTHING * float(variance):
        return even
    others = [_fit(layer, precision, inputs, _smoothing(layer, inputs), output)]
    if by_token and (peak := _coarse(inputs.samples.amax(1).median())) > 0:
        others.append(_fit(layer, precision, inputs, None, output, peak))
    best, least = min(others, key=lambda other: other[1])
    return best if least < _ERROR_AFTER_SMOOTHING * error else even


def _smoothing(layer: Layer, inputs: Seen) -> Tensor:
    """Steps for the input channels that share their spread between activations and weights."""
    reach, gain = inputs.extremes.abs().amax(0), by_input(layer.weight, layer.form.groups).abs().amax(1)
    # A channel that was quiet in the sample may not be later, so none is amplified past the typical one.
    reach = reach.clamp(min=float(reach.median()) + 1e-12)
    return (reach / gain.clamp(min=float(gain.max()) * 1e-4 + 1e-12)).sqrt()


def _fit(
    layer: Layer,
    precision: Precision,
    inputs: Seen,
    channel_scale: Tensor | None,
    output: ActivationQuantizer | None,
    peak: Tensor | None = None,
) -> tuple[QuantizedLayer, float]:
    """An integer layer, and the variance of its error, summed over its outputs."""
    assert precision.activation_bits
    groups, samples = layer.form.groups, inputs.samples
    gain = by_input(layer.weight, groups).square().sum(1)
    if peak is None:
        quantizer, rounded = _least_error_quantizer(inputs, precision.activation_bits, gain, channel_scale)
    else:
        within = Seen(samples / token_gains(samples, peak), inputs.extremes.clamp(max=peak), inputs.count)
        quantizer = _least_error_quantizer(within, precision.activation_bits, gain, None)[0]
        quantizer.peak = peak
        rounded = quantizer(samples)
    integer = to_nearest(layer, precision, quantizer, output)
    weight = integer.float_weight()
    shift = times_inputs(layer.weight, samples.mean(0), groups) - times_inputs(weight, rounded.mean(0), groups)
    integer.bias.add_(shift.flatten(1).sum(1))
    # Rounding errors are close to independent, so their effects add up without a full layer.
    of_weights = samples.var(0, correction=0) @ by_input(weight - layer.weight, groups).square().sum(1)
    remaining = 0.25 if precision.weight_bits < 7 else 1.0  # once narrow weights are compensated
    return integer, float((rounded - samples).var(0, correction=0) @ gain + remaining * of_weights)


def _output_quantizer(outputs: Seen) -> ActivationQuantizer:
    """One range for all channels, unless that would drown the quiet ones."""
    variance = outputs.samples.var(0, correction=0)
    even, rounded = _least_error_quantizer(outputs, 8, torch.ones_like(variance), None)
    noise = (rounded - outputs.samples).square().mean(0)
    if float((noise / variance.clamp(min=1e-30)).clamp(max=1).median()) < _OUTPUT_ERROR_WORTH_CHANNEL_SCALES:
        return even
    reach = outputs.extremes.abs().amax(0)
    channel_scale = reach.clamp(min=float(reach.median()) + 1e-12)
    return _least_error_quantizer(outputs, 8, channel_scale**-2, channel_scale)[0]


def scale_and_offset(low: Tensor, high: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The step between integers that span this range, and the integer that stands for zero."""
    scale = ((high - low) / (2**bits - 1)).clamp(min=1e-12)
    return scale, (-low / scale).round()


def _least_error_quantizer(
    seen: Seen, bits: int, gain: Tensor, channel_scale: Tensor | None
) -> tuple[ActivationQuantizer, Tensor]:
    """The range with the least error, each channel counting by its `gain`; and the samples as it rounds them."""
    extremes = seen.extremes if channel_scale is None else seen.extremes / channel_scale
    low, high = extremes.min().clamp(max=0), extremes.max().clamp(min=0)

    def candidate(share: float) -> ActivationQuantizer:
        # Only the longer side is cut short: after an activation, the other has no tail.
        reach = share * torch.maximum(-low, high)
        scale, offset = scale_and_offset(low.clamp(min=-reach), high.clamp(max=reach), bits)
        return ActivationQuantizer(bits, scale.log(), offset, channel_scale)

    def error(quantizer: ActivationQuantizer) -> float:
        typical, rare = ((quantizer(values) - values).square_() for values in (seen.samples, seen.extremes))
        # A sample seldom holds the rare large values, which are what clipping loses.
        return float((typical.mean(0) + rare.sum(0) / seen.count) @ gain)

    best = min((candidate(0.8**cuts) for cuts in range(3 + 3 * (8 - bits))), key=error)
    rounded = best(seen.samples)
    best.channel_scale = None if channel_scale is None else channel_scale.view(-1, *[1] * seen.positions)
    return best, rounded


def share_quantizers(network: Network) -> None:
    """A convolution that reads 8-bit integers takes them as they are, so that they pass from kernel to kernel."""

    def part(node: fx.Node) -> object:
        return network.body.get_submodule(str(node.target)) if node.op == "call_module" else None

    calls = network.body.graph.find_nodes(op="call_module")
    for node in calls:
        reader, source = part(node), node.all_input_nodes[0]
        while operator(source) == "max_pool2d":
            source = source.all_input_nodes[0]
        given = getattr(part(source), "output", None)
        alone = sum(call.target == node.target for call in calls) == 1
        if not (alone and given and isinstance(reader, QuantizedLayer) and reader.output and reader.input):
            continue
        if reader.input.bits == 8 and reader.input.channel_scale is None and given.channel_scale is None:
            reader.input = given
