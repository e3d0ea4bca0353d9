"""A compressed network as a list of edits and plain tensors, and back."""

import torch
from torch import Tensor

from paring.ir.capture.feed_forward import lift_feed_forwards
from paring.ir.experts import Experts, Neurons
from paring.ir.feed_forward import feed_forward_layers
from paring.ir.layers import Add, EmbeddingTable, Layer, Linear
from paring.ir.network import Batch, Network
from paring.ir.quantized import QuantizedAdd, QuantizedEmbedding, QuantizedLayer, TiedEmbedding
from paring.ir.quantizers import ActivationQuantizer, from_nibbles, to_nibbles
from paring.ir.sparse_weights import is_sparse, with_zeros, without_zeros
from paring.ir.stack import Stack
from paring.serve.manifest import Edits
from paring.serve.routing import Routing


@torch.no_grad()
def take_apart(network: Network) -> tuple[Edits, dict[str, Tensor]]:
    """Integer weights are stored as their integers; up to 4 bits, two to a byte, and a table's fine entries apart."""
    layers, tables = network.find(QuantizedLayer), network.find(QuantizedEmbedding)
    tensors = dict(network.state_dict())
    for path, layer in layers.items():
        if layer.precision.weight_bits <= 4:
            tensors[f"{path}.weight"] = to_nibbles(layer.weight.flatten(1))
    for path, plain in network.find(Layer).items():
        if is_sparse(plain.weight):
            tensors[f"{path}.present"], tensors[f"{path}.weight"] = without_zeros(plain.weight)
    for path, table in tables.items():
        if table.bits == 4:
            fine = table.fine_entries()
            tensors[f"{path}.fine_entries"], tensors[f"{path}.fine_integers"] = fine, table.integers[fine]
            tensors[f"{path}.integers"] = to_nibbles(table.integers.index_fill(0, fine, 0) + 8)
    narrowed = {path: stack for path, stack in network.find(Stack).items() if stack.exit}
    paths = {layer: path for path, layer in layers.items()}
    edits = Edits(
        units={sublayer.name: sublayer.units for sublayer, _ in network.sublayers()},
        widths={path: stack.width for path, stack in narrowed.items()},
        folded=[path for path, stack in narrowed.items() if stack.entry is None],
        table_bits={path: table.bits for path, table in tables.items()},
        precisions={path: layer.precision for path, layer in layers.items()},
        tied={path: paths[table.layer] for path, table in network.find(TiedEmbedding).items()},
        channels={group.name: group.units * group.size for group in network.channel_groups()},
        experts={layer.name: layer.experts.routing for layer in feed_forward_layers(network).values() if layer.experts},
    )
    return edits, {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}


@torch.no_grad()
def put_together(network: Network, edits: Edits, tensors: dict[str, Tensor], example: Batch) -> None:
    """Turn a freshly captured original into the stored network, in place."""
    tensors = dict(tensors)
    reshape(network, edits)
    if edits.experts:
        _split(network, edits.experts, example)
    layers, tables = network.find(Layer), network.find(EmbeddingTable)
    for path, plain in layers.items():
        if (present := tensors.pop(f"{path}.present", None)) is not None:
            tensors[f"{path}.weight"] = with_zeros(present, tensors[f"{path}.weight"], plain.weight.shape)

    def stored_quantizer(path: str, bits: int | None) -> ActivationQuantizer | None:
        if bits is None or f"{path}.log_scale" not in tensors:
            return None
        optional = tensors.get(f"{path}.channel_scale"), tensors.get(f"{path}.peak")
        return ActivationQuantizer(bits, tensors[f"{path}.log_scale"], tensors[f"{path}.offset"], *optional)

    quantized = {}
    for path, precision in edits.precisions.items():
        weight = layers[path].weight
        if precision.weight_bits <= 4:
            tensors[f"{path}.weight"] = from_nibbles(tensors[f"{path}.weight"], weight[0].numel()).reshape(weight.shape)
        quantized[path] = QuantizedLayer(
            layers[path].form,
            precision,
            integers=tensors[f"{path}.weight"].view(weight.shape),
            log_scale=tensors[f"{path}.log_scale"],
            zero=tensors[f"{path}.zero"],
            bias=tensors[f"{path}.bias"],
            input=stored_quantizer(f"{path}.input", precision.activation_bits),
            output=stored_quantizer(f"{path}.output", 8),
        )
        network.set_submodule(path, quantized[path])
    for path, total in network.find(Add).items():
        if output := stored_quantizer(f"{path}.output", 8):
            network.set_submodule(path, QuantizedAdd(total.relu, output))
    for path, layer in edits.tied.items():
        network.set_submodule(path, TiedEmbedding(quantized[layer]))
    for path, bits in edits.table_bits.items():
        integers = tensors[f"{path}.integers"]
        if bits == 4:
            tensors[f"{path}.integers"] = integers = (
                from_nibbles(integers, tables[path].weight.shape[1]).to(torch.int8) - 8
            )
            integers[tensors.pop(f"{path}.fine_entries")] = tensors.pop(f"{path}.fine_integers")
        network.set_submodule(
            path, QuantizedEmbedding(integers, tensors[f"{path}.scale"], tensors[f"{path}.mean"], bits)
        )
    network.load_state_dict(tensors)


def _split(network: Network, routings: dict[str, Routing], example: Batch) -> None:
    lift_feed_forwards(network, example, any(routing.router == "chain" for routing in routings.values()), routings)
    for sublayer in feed_forward_layers(network).values():
        assert isinstance(sublayer.mixer, Neurons)
        sublayer.experts = Experts(
            routings[sublayer.name], sublayer.mixer, sublayer.expand.weight.shape[1], len(sublayer.project.weight)
        )


def reshape(network: Network, edits: Edits) -> None:
    """Give it the edits' shapes. The sublayers' weights are blank."""
    network.resize_channel_groups(edits.channels)
    for path, stack in network.find(Stack).items():
        width = edits.widths.get(path, stack.width)
        if path in edits.widths:
            outer = stack.outer_width
            stack.entry, stack.exit = Linear(torch.zeros(width, outer)), Linear(torch.zeros(outer, width))
        if path in edits.folded:
            embeddings = network.embeddings()[stack]
            sizes = [len(weight) for weight in embeddings.weights()]
            embeddings.fold(
                [torch.zeros(n, width) for n in sizes], [torch.zeros(n, 1) for n in sizes], torch.zeros(width)
            )
            stack.entry = None
        for sublayer in stack.sublayers:
            sublayer.resize(edits.units[sublayer.name], width)
