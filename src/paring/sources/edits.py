"""A compressed network as a list of edits and plain tensors, and back."""

import torch
from torch import Tensor

from paring.ir.capture.program import Batch
from paring.ir.experts import Experts, Neurons
from paring.ir.feed_forward import feed_forward_layers, lift_feed_forwards
from paring.ir.layers import Linear, Product, Sum, Table
from paring.ir.network import Network
from paring.ir.quantized import IntegerProduct, IntegerSum, IntegerTable, TiedTable
from paring.ir.quantizers import Range, from_nibbles, to_nibbles
from paring.ir.sparse_weights import is_sparse, with_zeros, without_zeros
from paring.ir.stack import Stack
from paring.serve.manifest import Edits
from paring.serve.routing import Routing


@torch.no_grad()
def take_apart(network: Network) -> tuple[Edits, dict[str, Tensor]]:
    """Integer weights are stored as their codes; up to 4 bits, two to a byte, and a table's fine entries apart."""
    products, tables = network.find(IntegerProduct), network.find(IntegerTable)
    tensors = dict(network.state_dict())
    for path, product in products.items():
        if product.precision.weight_bits <= 4:
            tensors[f"{path}.weight"] = to_nibbles(product.weight.flatten(1))
    for path, plain in network.find(Product).items():
        if is_sparse(plain.weight):
            tensors[f"{path}.present"], tensors[f"{path}.weight"] = without_zeros(plain.weight)
    for path, table in tables.items():
        if table.bits == 4:
            fine = table.fine_entries()
            tensors[f"{path}.fine_entries"], tensors[f"{path}.fine_codes"] = fine, table.codes[fine]
            tensors[f"{path}.codes"] = to_nibbles(table.codes.index_fill(0, fine, 0) + 8)
    narrowed = {path: stack for path, stack in network.find(Stack).items() if stack.exit}
    paths = {product: path for path, product in products.items()}
    edits = Edits(
        units={layer.name: layer.units for layer, _ in network.sublayers()},
        widths={path: stack.width for path, stack in narrowed.items()},
        folded=[path for path, stack in narrowed.items() if stack.entry is None],
        table_bits={path: table.bits for path, table in tables.items()},
        precisions={path: product.precision for path, product in products.items()},
        tied={path: paths[table.product] for path, table in network.find(TiedTable).items()},
        channels={it.name: it.units * it.size for it in network.bundles()},
        experts={it.name: it.experts.routing for it in feed_forward_layers(network).values() if it.experts},
    )
    return edits, {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}


@torch.no_grad()
def put_together(network: Network, edits: Edits, tensors: dict[str, Tensor], example: Batch) -> None:
    """Turn a freshly captured original into the stored network, in place."""
    tensors = dict(tensors)
    reshape(network, edits)
    if edits.experts:
        _split(network, edits.experts, example)
    products, tables = network.find(Product), network.find(Table)
    for path, plain in products.items():
        if (present := tensors.pop(f"{path}.present", None)) is not None:
            tensors[f"{path}.weight"] = with_zeros(present, tensors[f"{path}.weight"], plain.weight.shape)

    def stored_range(path: str, bits: int | None) -> Range | None:
        if bits is None or f"{path}.log_scale" not in tensors:
            return None
        optional = tensors.get(f"{path}.spread"), tensors.get(f"{path}.peak")
        return Range(bits, tensors[f"{path}.log_scale"], tensors[f"{path}.offset"], *optional)

    integers = {}
    for path, precision in edits.precisions.items():
        weight = products[path].weight
        if precision.weight_bits <= 4:
            tensors[f"{path}.weight"] = from_nibbles(tensors[f"{path}.weight"], weight[0].numel()).reshape(weight.shape)
        integers[path] = IntegerProduct(
            products[path].form,
            precision,
            codes=tensors[f"{path}.weight"].view(weight.shape),
            log_scale=tensors[f"{path}.log_scale"],
            zero=tensors[f"{path}.zero"],
            bias=tensors[f"{path}.bias"],
            input=stored_range(f"{path}.input", precision.activation_bits),
            output=stored_range(f"{path}.output", 8),
        )
        network.set_submodule(path, integers[path])
    for path, total in network.find(Sum).items():
        if output := stored_range(f"{path}.output", 8):
            network.set_submodule(path, IntegerSum(total.relu, output))
    for path, product in edits.tied.items():
        network.set_submodule(path, TiedTable(integers[product]))
    for path, bits in edits.table_bits.items():
        codes = tensors[f"{path}.codes"]
        if bits == 4:
            tensors[f"{path}.codes"] = codes = from_nibbles(codes, tables[path].weight.shape[1]).to(torch.int8) - 8
            codes[tensors.pop(f"{path}.fine_entries")] = tensors.pop(f"{path}.fine_codes")
        network.set_submodule(path, IntegerTable(codes, tensors[f"{path}.scale"], tensors[f"{path}.mean"], bits))
    network.load_state_dict(tensors)


def _split(network: Network, routings: dict[str, Routing], example: Batch) -> None:
    lift_feed_forwards(network, example, any(it.router == "chain" for it in routings.values()), routings)
    for layer in feed_forward_layers(network).values():
        assert isinstance(layer.mixer, Neurons)
        layer.experts = Experts(
            routings[layer.name], layer.mixer, layer.expand.weight.shape[1], len(layer.project.weight)
        )


def reshape(network: Network, edits: Edits) -> None:
    """Give it the edits' shapes. The sublayers' weights are blank."""
    network.resize_bundles(edits.channels)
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
        for layer in stack.sublayers:
            layer.resize(edits.units[layer.name], width)
