"""Moving the layer that leads into a narrowed stream into the embedding tables, which narrows them too."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from paring.ir.embeddings import Embeddings
from paring.ir.layers import EmbeddingTable
from paring.ir.network import Batch, Network
from paring.ir.recording import first_call

_PRIOR_SIGHTINGS = 4  # an entry that was seen this often gets half of the correction that the sample suggests


def exportable(student: Network, batches: list[Batch]) -> Network:
    """A copy without what only training needs, and with its entries folded."""
    network = student.copy(sharing=student)
    network.drop_readouts()
    for path, table in network.find(EmbeddingTable).items():
        network.set_submodule(path, EmbeddingTable(table.weight))
    fold_entries(network, batches)
    return network


@torch.no_grad()
def fold_entries(network: Network, batches: list[Batch]) -> None:
    """Fold in place. The tables must still be in float."""
    for stack, embeddings in network.embeddings().items():
        if stack.entry is None:
            continue
        weights = embeddings.weights()
        matrix: Tensor = stack.entry.weight
        variances = list(embeddings.variances)
        if embeddings.gain is not None:
            matrix = matrix * embeddings.gain
            matrix = matrix - matrix.mean(1, keepdim=True)  # the norm's subtraction of the mean
            variances = _variance_shares(weights, _lookups(network, embeddings, batches), embeddings.eps)
        if sum(share.min() for share in variances) > 0:  # or some input would get the root of a negative number
            embeddings.fold([weight @ matrix.T for weight in weights], variances, stack.entry(embeddings.shift))
            stack.entry = None


def _lookups(network: Network, embeddings: Embeddings, batches: Iterable[Batch]) -> Tensor:
    """(tables, tokens): the entries that are added up for each token of the batches."""
    seen: list[Tensor] = []
    for batch in batches:
        ids = first_call(embeddings, partial(network, **batch)).arguments
        seen.append(torch.stack(torch.broadcast_tensors(*ids)).flatten(1))
    return torch.cat(seen, 1).long()


def _variance_shares(weights: list[Tensor], lookups: Tensor, eps: float) -> list[Tensor]:
    """For each table (entries, 1), such that the shares of any entries add up to about their sum's variance.

    That is exact if the entries' differences from their tables' typical ones are uncorrelated. What remains
    is fitted on the sample, for entries that keep together, such as a first token and the first position.
    """
    found = [weight[ids] for weight, ids in zip(weights, lookups, strict=True)]
    total = torch.stack(found).sum(0)
    typical = total.mean(0)
    overlap = typical.var(correction=0) * (1 - 1 / len(weights)) - eps / len(weights)
    shares = [
        (weight + (typical - entries.mean(0))).var(1, correction=0) - overlap
        for weight, entries in zip(weights, found, strict=True)
    ]
    missing = total.var(1, correction=0) + eps - sum(share[ids] for share, ids in zip(shares, lookups, strict=True))
    for share, ids in zip(shares, lookups, strict=True):
        correction = ids.bincount(missing, len(share)) / (ids.bincount(minlength=len(share)) + _PRIOR_SIGHTINGS)
        share += correction
        missing -= correction[ids]
    return [share[:, None] for share in shares]
