"""What the feed-forward layers get on sample data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.ir.blocks import Block
from paring.ir.capture.program import Batch
from paring.ir.feed_forward import Branch, feed_forward_layers
from paring.ir.network import Network
from paring.ir.recording import marking
from paring.ir.stack import Stack
from paring.train.devices import mixed_precision

_KEPT_TOKENS = 6000  # or up to twice as many
FIRST_TOKENS_SHARE = 0.2  # of all the weight, where only they are read in the end


@contextmanager
def first_tokens(network: Network) -> Iterator[dict[nn.Module, Tensor]]:
    """While this is open, the dict holds where they are among the tokens of each layer in which they count more."""
    found: dict[nn.Module, Tensor] = {}

    def mark(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        found[layer] = arguments[1].slots[:, 0]

    with ExitStack() as markers:
        for stack in network.find(Stack).values():
            for layer in stack.sublayers[: stack.first_only_from] if stack.first_only else ():
                markers.enter_context(layer.register_forward_pre_hook(mark))
        yield found


@torch.no_grad()
def sample_inputs(network: Network, batches: list[Batch]) -> dict[str, Tensor]:
    """For each layer, (tokens, inputs). Layers that work on the same tokens get the same ones."""
    seen: dict[str, list[Tensor]] = defaultdict(list)
    layers, steps = feed_forward_layers(network), dict[str, int]()

    def mark(firsts: Mapping[nn.Module, Tensor], layer: str, inputs: Tensor, _: Tensor) -> None:
        path = layer.removesuffix(".expand")
        step = steps.setdefault(path, 1 + len(inputs) * len(batches) // (2 * _KEPT_TOKENS))
        chosen = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[::step]
        seen[path].append(inputs[chosen])
        if (first := firsts.get(layers[path])) is not None:
            seen[path] += [inputs[first]] * round(FIRST_TOKENS_SHARE * len(chosen) / len(first))

    with first_tokens(network) as firsts, marking(network, [f"{it}.expand" for it in layers], partial(mark, firsts)):
        for batch in batches:
            with mixed_precision(network.device):
                network(**batch)
    return {path: torch.cat(parts) for path, parts in seen.items()}


def layers_in(block: Block, layers: Mapping[str, Branch]) -> list[str]:
    return [path for path in layers if f"{path}.expand" in block.layers]
