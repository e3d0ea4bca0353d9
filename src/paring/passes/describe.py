"""Telling what was done to a network, and on what evidence."""

from collections import Counter

from paring.backends.backend import Backend
from paring.backends.latency_table import LatencyTable
from paring.ir.blocks import Block
from paring.ir.cascade import Cascade
from paring.ir.counting import count_weights
from paring.ir.experts import Experts
from paring.ir.first_stage import FirstStage
from paring.ir.layers import Layer, Window
from paring.ir.network import Network
from paring.ir.quantized import QuantizedEmbedding, QuantizedLayer, TiedEmbedding
from paring.ir.sparse_weights import is_sparse
from paring.ir.stack import Stack
from paring.report.measurements import LayerCut, Module
from paring.serve.precision import Precision
from paring.train.teacher import Mix


def layers(original: Network, compressed: Network) -> list[LayerCut]:
    channel_groups = [
        LayerCut(
            group.name,
            "heads" if group.size > 1 else "channels",
            group.units,
            compressed.channels[group.name] // group.size,
            1,
            1,
        )
        for group in original.channel_groups()
    ]
    return [
        LayerCut(
            before.name, "heads" if before.attends else "neurons", before.units, after.units, before.width, after.width
        )
        for (before, _), (after, _) in zip(original.sublayers(), compressed.sublayers(), strict=True)
    ] + channel_groups


def distilling(mix: Mix, student: str | None, batches: int) -> list[str]:
    said = [f"The student, {student}, was matched to the teacher layer by layer."] if student else []
    said += ["The teacher went on learning from the labels, in the same steps."] if mix.online else []
    return [*said, f"It trained on {batches:,} batches, with alpha {mix.alpha:g} and beta {mix.beta:g}."]


def parameters(original: Network, compressed: Network) -> str:
    zeros = sum(int((layer.weight == 0).sum()) for layer in compressed.find(Layer).values() if is_sparse(layer.weight))
    before, after = (count_weights(network, tables=True) for network in (original, compressed))
    left_out = f" The file leaves {zeros:,} zeros out. They are put back on loading, so they save no time or memory."
    return f"It has {after - zeros:,} parameters, and the original {before:,}.{left_out * bool(zeros)}"


def on_target(target: LatencyTable, slowdown: float) -> str:
    return (
        f"The cut was priced for the target ({target.machine}), where its layers should take {slowdown:.2g} times "
        "as long as here. The times shown are this machine's: run paring evaluate there to measure them."
    )


def steps(original: Network, compressed: Network, *, retrained: bool) -> list[str]:
    said = []
    stacks = compressed.find(Stack).values()
    if any(layer.attends for layer, _ in compressed.sublayers()):
        narrows = any(stack.first_only for stack in stacks)
        said.append(
            ("Padding is skipped, and query" if any(stack.padding for stack in stacks) else "Query")
            + ", key and value are one layer"
            + ("; the last layers compute only the first token." if narrows else ".")
        )
    cut = layers(original, compressed)
    if any(layer.after < layer.before for layer in cut):
        kept = [
            f"{sum(layer.after for layer in kind):,} of {sum(layer.before for layer in kind):,} {unit}"
            for unit in ("heads", "neurons", "channels")
            if (kind := [layer for layer in cut if layer.unit == unit])
        ]
        said.append(f"Distilled while pruning, down to {' and '.join(kept)}.")
    for before, after in {(layer.width_before, layer.width_after) for layer in cut}:
        if after < before:
            said.append(f"The residual stream was narrowed from {before:,} to {after:,} channels while distilling.")
    if any(embeddings.folded for embeddings in compressed.embeddings().values()):
        said.append("The embedding tables were narrowed with it.")
    if routings := [experts.routing for experts in compressed.find(Experts).values()]:
        on, total = (
            sum(routing.neurons_on for routing in routings),
            sum(routing.routed + routing.shared for routing in routings),
        )
        runs = (
            "the runtime's own operator"
            if any(routing.fused for routing in routings)
            else "gathering each expert's tokens"
        )
        said.append(
            f"{len(routings)} feed-forward layer{'s are' if routings[1:] else ' is'} split into experts, with "
            f"{routings[0].router} routers computed from the weights. A token runs {on / total:.0%} of the neurons, "
            f"and the file skips the others by {runs}."
        )
    kinds = Counter(
        (isinstance(layer.form, Window), layer.precision) for layer in compressed.find(QuantizedLayer).values()
    )
    for (convolves, precision), number in kinds.items():
        subject = f"{'convolution' if convolves else 'matrix layer'}{'s have' if number > 1 else ' has'}"
        said.append(f"{number} {subject} {_widths(precision)}.")
    if kinds and retrained:
        said.append("Weights, scales and offsets were retrained through the rounding, without labels.")
    if compressed.find(TiedEmbedding):
        said.append("The embedding table reads the last layer's weights, which are stored once.")
    for table in compressed.find(QuantizedEmbedding).values():
        fine = len(table.fine_entries())
        said.append(
            f"An embedding table keeps all of its {len(table.integers):,} entries, at {table.bits} bits"
            + (f"; the {fine:,} commonest at 8." if fine else ".")
        )
    return said


def cascade(original: Network, model: Cascade, names: list[str]) -> list[str]:
    said = [
        f"It is a cascade of {len(names)} stages. Each answers the rows that it is sure of and passes the others on, "
        "and its logits are calibrated to the last stage's."
    ]
    for number, (stage, name) in enumerate(zip(model.stages, names, strict=True), 1):
        if isinstance(stage, FirstStage):
            sizes = stage.sizes
            sentences = [f"Word vectors of width {sizes.width}, and {sizes.layers} convolutions over them."]
        else:
            assert isinstance(stage, Network)
            sentences = steps(original, stage, retrained=False)
        said.append(f"Stage {number} ({name}): {' '.join(sentences)}")
    return said


def _widths(precision: Precision) -> str:
    weights = f"{precision.top.bit_length()}-bit weights" + (
        f" in groups of {precision.group}" if precision.group else ""
    )
    if precision.activation_bits is None:
        return f"{weights}, and float activations"
    activations = "a fixed range" if precision.fixed_range else "a range for each group of each token"
    return f"{weights}, and {precision.activation_bits}-bit activations with {activations}"


def modules(
    backend: Backend, network: Network, blocks: list[Block], before: dict[str, float], after: dict[str, float]
) -> list[Module]:
    layers = network.find(QuantizedLayer)
    return [
        Module(
            name,
            layer.precision.weight_bits,
            layer.precision.activation_bits,
            backend.kernel(layer.precision),
            before[path],
            after[path],
        )
        for block in blocks
        for path, name in block.layers.items()
        if (layer := layers.get(path))
    ]
