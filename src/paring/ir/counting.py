"""Counting a network's parameters."""

from paring.ir.attention import Attention
from paring.ir.layers import EmbeddingTable, Readout
from paring.ir.network import Network


def count_weights(network: Network, tables: bool) -> int:
    """The parameters that it is exported with. A head that is an embedding table too counts as that table."""
    variances = [embeddings.variances for embeddings in network.embeddings().values()]  # of folded tables' entries
    apart = [
        *variances,
        *network.find(Readout).values(),
        *network.find(EmbeddingTable).values(),
        *map(network.get_submodule, network.ties().values()),
    ]
    count = sum(
        parameter.numel()
        for parameter in set(network.parameters()) - {parameter for part in apart for parameter in part.parameters()}
    )
    count += sum(table.numel() for part in network.find(Attention).values() for table in part.distance_tables)
    count += tables * sum(table.weight.numel() for table in network.find(EmbeddingTable).values())
    count += tables * sum(share.numel() for shares in variances for share in shares)
    for stack, embeddings in network.embeddings().items():
        if stack.entry:  # it will be folded into the tables
            narrowing = sum(map(len, embeddings.weights())) * (embeddings.width - stack.width - 1)
            count -= stack.entry.weight.numel() + tables * narrowing
    return count
