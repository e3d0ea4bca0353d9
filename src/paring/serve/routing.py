"""The shape of one feed-forward layer that is split into experts."""

from dataclasses import dataclass

from paring.options import RouterKind


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The layer's neurons are those of each expert in turn, and then the shared ones, which are always on."""

    experts: int
    size: int  # the neurons in an expert
    shared: int
    active: int  # the experts that are on for a token
    router: RouterKind
    rank: int  # of the router's picture of the weights
    groups: int = 1  # of neighbouring experts, among which a tree chooses first
    follows: str | None = None  # in a chain, the layer whose best expert selects this router's offsets
    states: int = 0  # that layer's experts
    fused: bool = False  # whether the runtime's own operator runs it, where that can

    @property
    def routed(self) -> int:
        return self.experts * self.size

    @property
    def neurons_on(self) -> int:
        return self.shared + self.active * self.size

    @property
    def coarse_rank(self) -> int:
        return max(1, self.rank // 3)

    @property
    def open_groups(self) -> int:
        """Enough to hold half as many experts again as are on."""
        return min(self.groups, -(-3 * self.active * self.groups // (2 * self.experts)))
