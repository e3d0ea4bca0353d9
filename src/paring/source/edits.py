"""A compressed network as a list of edits and plain tensors, and back."""

import torch
from torch import Tensor

from paring.graph.layers import IntegerLinear, IntegerTable, Linear, Table
from paring.graph.network import Network
from paring.graph.stack import Stack
from paring.runtime.manifest import Edits


@torch.no_grad()
def take_apart(network: Network) -> tuple[Edits, dict[str, Tensor]]:
    """Integer weights are stored as their codes; 4-bit codes two to a byte, and fine entries apart."""
    products, tables = network.find(IntegerLinear), network.find(IntegerTable)
    tensors = dict(network.state_dict())
    for path, product in products.items():
        tensors[f"{path}.weight"] = product.weight_codes().to(torch.int8)
    for path, table in tables.items():
        if table.bits == 4:
            fine = table.fine_entries()
            tensors[f"{path}.fine_entries"], tensors[f"{path}.fine_codes"] = fine, table.codes[fine]
            coarse = table.codes.index_fill(0, fine, 0)
            pairs = torch.nn.functional.pad(coarse + 8, (0, coarse.shape[1] % 2)).to(torch.uint8)
            tensors[f"{path}.codes"] = pairs[:, 0::2] | pairs[:, 1::2] << 4
    narrowed = {path: stack for path, stack in network.find(Stack).items() if stack.exit}
    edits = Edits(
        units={layer.name: layer.units for layer, _ in network.sublayers()},
        widths={path: stack.width for path, stack in narrowed.items()},
        folded=[path for path, stack in narrowed.items() if stack.entry is None],
        integer_products=list(products),
        table_bits={path: table.bits for path, table in tables.items()},
    )
    return edits, {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}


@torch.no_grad()
def put_together(network: Network, edits: Edits, tensors: dict[str, Tensor]) -> None:
    """Turn a freshly captured original into the stored network, in place."""
    tensors = dict(tensors)
    for path, stack in network.find(Stack).items():
        width = edits.widths.get(path, stack.width)
        if path in edits.widths:
            stack.entry, stack.exit = Linear(torch.zeros(width, stack.width)), Linear(torch.zeros(stack.width, width))
        if path in edits.folded:
            embeddings = network.embeddings()[stack]
            sizes = [len(weight) for weight in embeddings.weights()]
            embeddings.fold(
                [torch.zeros(n, width) for n in sizes], [torch.zeros(n, 1) for n in sizes], torch.zeros(width)
            )
            stack.entry = None
        for layer in stack.sublayers:
            layer.resize(edits.units[layer.name], width)
    products, tables = network.find(Linear), network.find(Table)
    for path in edits.integer_products:
        tensors[f"{path}.weight"] = tensors[f"{path}.weight"] * tensors[f"{path}.log_weight_scale"].exp()[:, None]
        network.set_submodule(
            path, IntegerLinear(products[path].weight, products[path].bias, tensors.get(f"{path}.smoothing"))
        )
    for path, bits in edits.table_bits.items():
        codes = tensors[f"{path}.codes"]
        if bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1).to(torch.int8) - 8
            tensors[f"{path}.codes"] = codes = codes[:, : tables[path].weight.shape[1]]
            codes[tensors.pop(f"{path}.fine_entries")] = tensors.pop(f"{path}.fine_codes")
        network.set_submodule(path, IntegerTable(codes, tensors[f"{path}.scale"], tensors[f"{path}.mean"], bits))
    network.load_state_dict(tensors)
