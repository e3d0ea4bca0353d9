"""A fitted table model: the network, alone or in a weighted sum with others."""

import copy
from dataclasses import dataclass

import torch

from paring.serve.tables import Features
from paring.sources.table import TableNetwork
from paring.tabular.examples import Scores
from paring.tabular.kernel import Kernel
from paring.tabular.members import Boosting, Forest, LinearModel

Member = Kernel | LinearModel | Forest | Boosting


@dataclass(frozen=True)
class Model:
    network: TableNetwork  # calibrated on its own, so that it can be used without the rest
    weight: float = 1.0  # the network's
    members: tuple[tuple[float, Member], ...] = ()

    def outputs(self, features: Features) -> Scores:
        """Logits, values or embeddings."""
        outputs = self.weight * network_outputs(self.network, features)
        return sum((weight * member.scores(features) for weight, member in self.members), outputs)


@torch.no_grad()
def network_outputs(network: TableNetwork, features: Features) -> Scores:
    """In double precision, so that a row's answer doesn't hang on its batch."""
    return copy.deepcopy(network).double()(torch.from_numpy(features).double()).numpy()
