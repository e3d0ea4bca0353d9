"""What the feed-forward layers get on sample data."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from paring.ir.blocks import Block
from paring.ir.feed_forward import feed_forward_layers
from paring.ir.network import Batch, Network
from paring.ir.recording import Call, recording
from paring.ir.stack import Stack
from paring.ir.sublayer import Branch
from paring.train.devices import mixed_precision

_KEPT_TOKENS = 6000  # or up to twice as many
FIRST_TOKENS_SHARE = 0.2  # of all the weight, where only they are read in the end


def first_tokens(network: Network, layer: Branch, call: Call) -> Tensor | None:
    """Where they are among the tokens of this call, if only they are read in the end, and so count more."""
    for stack in network.find(Stack).values():
        if stack.first_only and layer in stack.sublayers[: stack.first_only_from]:
            return call.arguments[1].slots[:, 0]
    return None


@torch.no_grad()
def sample_inputs(network: Network, batches: list[Batch]) -> dict[str, Tensor]:
    """For each layer, (tokens, inputs). Layers that work on the same tokens get the same ones."""
    seen: dict[str, list[Tensor]] = defaultdict(list)
    layers, steps = feed_forward_layers(network), dict[str, int]()

    expands = {path: layer.expand for path, layer in layers.items()}
    with recording(layers) as calls, recording(expands) as expand_calls, mixed_precision(network.device):
        for batch in batches:
            network(**batch)
            for path, layer in layers.items():
                inputs = expand_calls[path].input
                step = steps.setdefault(path, 1 + len(inputs) * len(batches) // (2 * _KEPT_TOKENS))
                chosen = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[::step]
                seen[path].append(inputs[chosen])
                if (first := first_tokens(network, layer, calls[path])) is not None:
                    seen[path] += [inputs[first]] * round(FIRST_TOKENS_SHARE * len(chosen) / len(first))
    return {path: torch.cat(parts) for path, parts in seen.items()}


def layers_in(block: Block, layers: Mapping[str, Branch]) -> list[str]:
    return [path for path in layers if f"{path}.expand" in block.layers]
