"""A mixture of experts as ONNX Runtime operators. Experts that are off do no work."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from paring.backends.onnx.builder import RUNTIME_DOMAIN, Builder
from paring.backends.onnx.formats import kernel, kernel_bits
from paring.backends.onnx.layers import AnyLayer, accuracy_level, encode, grouped_operands, linear, multiply
from paring.ir.experts import CLOSED, QUICK_GELU_SLOPE, Experts, Neurons, Router, tie_breaks
from paring.ir.layers import Linear
from paring.ir.quantized import QuantizedLayer
from paring.ir.quantizers import ActivationQuantizer
from paring.ir.sublayer import Branch, FeedForward
from paring.serve.routing import Routing

_OFF_LOGIT = np.float32(-1e4)


def activate(build: Builder, neurons: Neurons, values: ir.Value) -> ir.Value:
    """Of (tokens, neurons), or twice as many if they are gated."""
    if neurons.gated:
        return _gated(build, neurons, *(build.op("Slice", values, [start], [2**62], [1], [2]) for start in (0, 1)))
    match neurons.activation:
        case "relu":
            return build.op("Relu", values)
        case "silu":
            return build.op("Mul", values, build.op("Sigmoid", values))
        case "quick_gelu":
            return build.op("Mul", values, build.op("Sigmoid", build.op("Mul", values, np.float32(QUICK_GELU_SLOPE))))
        case name:
            return build.op("Gelu", values, approximate="tanh" if name == "gelu_tanh" else "none")


def _gated(build: Builder, neurons: Neurons, gates: ir.Value, values: ir.Value) -> ir.Value:
    return build.op("Mul", activate(build, Neurons(neurons.activation), gates), values)


def _dense_neurons(build: Builder, expand: AnyLayer, neurons: Neurons, tokens: ir.Value) -> ir.Value:
    if not neurons.gated:
        return activate(build, neurons, linear(build, expand, tokens))
    gates_first = torch.arange(len(expand.weight)).view(-1, 2).T.flatten()  # two halves are quicker to take apart
    projected = multiply(build, expand, encode(build, expand, tokens), gates_first)
    return _gated(build, neurons, *build.node("Split", projected, axis=1, outputs=2, num_outputs=2).outputs)


def feed_forward(build: Builder, branch: FeedForward, values: ir.Value, before: ir.Value | None = None) -> ir.Value:
    tokens = build.op("Reshape", values, [-1, branch.expand.weight.shape[1]])
    previous = None
    if before is not None:
        previous = build.op(
            "Cast", build.op("Reshape", build.op("Gather", before, -1, axis=-1), [-1]), to=ir.DataType.INT64
        )
    outputs, best = feed_forward_branch(build, branch, tokens, previous)
    if branch.hands_on:
        assert best
        outputs = build.op(
            "Concat", outputs, build.op("Cast", build.op("Unsqueeze", best, [1]), to=ir.DataType.FLOAT), axis=1
        )
    return build.op("Reshape", outputs, build.op("Concat", build.op("Shape", values, end=-1), [-1], axis=0))


def feed_forward_branch(
    build: Builder, branch: Branch, tokens: ir.Value, previous: ir.Value | None
) -> tuple[ir.Value, ir.Value | None]:
    """As `Experts.forward`, or for a dense layer its outputs alone."""
    experts, neurons = branch.experts, branch.mixer
    assert isinstance(neurons, Neurons)
    if experts is None:
        return linear(build, branch.project, _dense_neurons(build, branch.expand, neurons, tokens)), None
    routing = experts.routing
    summary = linear(build, experts.router.summarise, tokens)
    scores = _scores(build, experts.router, routing, summary, previous)
    encoded = encode(build, branch.expand, tokens)

    def run(some: ir.Value, start: int, stop: int, bias: Tensor) -> ir.Value:
        projected = multiply(build, branch.expand, some, slice(start * neurons.reads, stop * neurons.reads))
        return linear(build, _reading(branch.project, start, stop, bias), activate(build, neurons, projected))

    # All stand-ins are added, and an expert that is on takes its own away again.
    bias, outputs = branch.project.bias + experts.stand_ins.sum(0), linear(build, experts.rest, summary)
    shared = run(encoded, routing.routed, routing.routed + routing.shared, bias) if routing.shared else bias
    outputs = build.op("Add", outputs, shared)
    if routing.fused and can_fuse(branch) and not build.portable:
        outputs = build.op("Add", outputs, _fused(build, branch, experts, tokens, scores))
    else:
        for index, own in enumerate(_tokens_of_each(build, scores, routing.experts, routing.active)):
            some, start = build.op("Gather", encoded, own), index * routing.size
            given = run(some, start, start + routing.size, -experts.stand_ins[index])
            outputs = build.op("ScatterND", outputs, build.op("Unsqueeze", own, [1]), given, reduction="add")
    return outputs, build.op("ArgMax", scores, axis=1, keepdims=0)


def can_fuse(branch: Branch) -> bool:
    """Whether `MoE` or `QMoE` computes this layer."""
    expand, project, neurons = branch.expand, branch.project, branch.mixer
    assert isinstance(neurons, Neurons)
    is_known = neurons.activation == "silu" if neurons.gated else neurons.activation != "quick_gelu"
    if expand.weight.shape[1] != len(project.weight) or not is_known:
        return False
    if not (isinstance(expand, QuantizedLayer) and isinstance(project, QuantizedLayer)):
        return isinstance(expand, Linear) and isinstance(project, Linear)
    precision = expand.precision
    in_groups = kernel(precision).endswith("groups") and len(project.weight) % (precision.group or 1) == 0
    return in_groups and precision == project.precision and precision.activation_bits in (8, None)


def _scores(build: Builder, router: Router, routing: Routing, summary: ir.Value, previous: ir.Value | None) -> ir.Value:
    def sums(estimates: ir.Value, gains: Tensor, blocks: int) -> ir.Value:
        effects = build.op("Mul", activate(build, router.neurons, estimates), gains)
        by_block = build.op("Reshape", build.op("Mul", effects, effects), [0, blocks, len(gains) // blocks])
        return build.op("ReduceSum", by_block, [2], keepdims=0)

    if router.coarse is None:
        estimates = linear(build, router.estimate, summary)
        if router.offsets is not None:
            estimates = build.op("Add", estimates, build.op("Gather", router.offsets, previous))
        return sums(estimates, router.gains, routing.experts)
    leading = build.op("Slice", summary, [0], [routing.coarse_rank], [1])
    coarse = sums(linear(build, router.coarse, leading), router.gains, routing.groups)
    members, rows = routing.experts // routing.groups, len(router.estimate.weight) // routing.groups
    closed = build.op(
        "Expand", np.float32(CLOSED), build.op("Concat", build.op("Shape", summary, end=1), [members], axis=0)
    )
    encoded, by_group = encode(build, router.estimate, summary), []
    for group, own in enumerate(_tokens_of_each(build, coarse, routing.groups, routing.open_groups)):
        some = build.op("Gather", encoded, own)
        estimates = multiply(build, router.estimate, some, slice(group * rows, (group + 1) * rows))
        fine = sums(estimates, router.gains.chunk(routing.groups)[group], members)
        by_group.append(build.op("ScatterND", closed, build.op("Unsqueeze", own, [1]), fine))
    return build.op("Concat", *by_group, axis=1)


def _highest(build: Builder, scores: ir.Value, blocks: int, count: int, on: float, off: float) -> ir.Value:
    """(tokens, blocks): `on` for the `count` highest of each token, and else `off`."""
    chosen = build.node("TopK", build.op("Add", scores, tie_breaks(blocks)), [count], outputs=2, sorted=0).outputs[1]
    blank, marks = (
        build.op("Expand", np.float32(filling), build.op("Shape", like))
        for filling, like in ((off, scores), (on, chosen))
    )
    return build.op("ScatterElements", blank, chosen, marks, axis=1)


def _tokens_of_each(build: Builder, scores: ir.Value, blocks: int, count: int) -> Iterator[ir.Value]:
    on = build.op("Transpose", _highest(build, scores, blocks, count, 1, 0))
    sizes = build.op("Cast", build.op("ReduceSum", on, [1], keepdims=0), to=ir.DataType.INT64)
    tokens = build.op("Gather", build.op("NonZero", on), 1)
    return iter(build.node("Split", tokens, sizes, outputs=blocks).outputs)


def _fused(build: Builder, branch: Branch, experts: Experts, tokens: ir.Value, scores: ir.Value) -> ir.Value:
    """The operators weigh the experts by a softmax. Equal logits make that a mean."""
    routing, neurons, count = experts.routing, experts.router.neurons, experts.routing.experts
    logits = _highest(build, scores, count, routing.active, 0, float(_OFF_LOGIT))
    rows, first_bias = slice(routing.routed * neurons.reads), branch.expand.bias[: routing.routed * neurons.reads]
    second = _stacked(branch.project, routing)
    settings: dict[str, Any] = {"k": routing.active, "normalize_routing_weights": 1, "domain": RUNTIME_DOMAIN}
    settings["activation_type"] = "swiglu" if neurons.gated else neurons.activation.removesuffix("_tanh")
    settings |= {"swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0} if neurons.gated else {}
    biases = first_bias.view(count, -1), -experts.stand_ins
    if isinstance(branch.expand, QuantizedLayer) and isinstance(second, QuantizedLayer):
        precision, width = second.precision, len(branch.project.weight)
        (integers, scales, zeros), (last_integers, last_scales, last_zeros) = (
            [build.op("Reshape", operand, [count, outputs, -1]) for operand in grouped_operands(build, layer, some)]
            for layer, some, outputs in (
                (branch.expand, rows, routing.size * neurons.reads),
                (second, slice(None), width),
            )
        )
        operands = (
            integers,
            scales,
            biases[0],
            last_integers,
            last_scales,
            biases[1],
            None,
            None,
            None,
            zeros,
            last_zeros,
        )
        settings |= {"expert_weight_bits": kernel_bits(precision), "block_size": precision.group}
        mean = build.op("QMoE", tokens, logits, *operands, accuracy_level=accuracy_level(precision), **settings)
    else:
        weights = branch.expand.weight[rows].unflatten(0, (count, -1)), second.weight.unflatten(0, (count, -1))
        mean = build.op("MoE", tokens, logits, weights[0], biases[0], weights[1], biases[1], **settings)
    return build.op("Mul", mean, np.float32(routing.active))


def _reading(layer: AnyLayer, start: int, stop: int, bias: Tensor) -> AnyLayer:
    """The part of a layer that reads these inputs. They must be whole groups."""
    if not isinstance(layer, QuantizedLayer):
        return Linear(layer.weight[:, start:stop], bias)
    group, quantizer = layer.precision.group, layer.input
    groups = slice(start // group, -(-stop // group)) if group else slice(None)
    if quantizer and quantizer.channel_scale is not None:
        quantizer = ActivationQuantizer(
            quantizer.bits, quantizer.log_scale, quantizer.offset, quantizer.channel_scale[start:stop]
        )
    integers, log_scale, zero = layer.weight[:, start:stop], layer.log_scale[:, groups], layer.zero[:, groups]
    return QuantizedLayer(
        layer.form, layer.precision, integers=integers, log_scale=log_scale, zero=zero, bias=bias, input=quantizer
    )


def _stacked(layer: AnyLayer, routing: Routing) -> AnyLayer:
    """Each expert's part of the last layer, one under the other."""
    parts = [_reading(layer, at, at + routing.size, layer.bias) for at in range(0, routing.routed, routing.size)]

    def joined(name: str) -> Tensor:
        return torch.cat([getattr(part, name) for part in parts])

    if not isinstance(layer, QuantizedLayer):
        return Linear(joined("weight"))
    tensors = {name: joined(name) for name in ("log_scale", "zero", "bias")}
    return QuantizedLayer(layer.form, layer.precision, integers=joined("weight"), input=None, output=None, **tensors)
