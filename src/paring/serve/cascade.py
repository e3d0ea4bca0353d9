"""How a cascade decides which stage answers a row, and the sizes of its first stage."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Exit:
    """A stage's logits are `scale` x its own + `carry` x those of the stage before.

    It answers the rows whose margin is at least the `threshold`. The last stage answers all that reach it.
    """

    scale: float = 1.0
    carry: float = 0.0
    threshold: float = 0.0


@dataclass(frozen=True)
class FirstStageSizes:
    vocabulary: int
    width: int
    layers: int
    outputs: int
    by_token: bool  # it has outputs for each token, and not for each row
    pairs: bool  # it reads which text of a pair each token is in
