"""A network's feed-forward layers, in residual blocks and outside them."""

from paring.ir.network import Network
from paring.ir.stack import Stack
from paring.ir.sublayer import Branch, FeedForward

FEWEST_NEURONS = 64


def is_wide(branch: Branch) -> bool:
    """Whether it has neurons enough to split into experts."""
    return not branch.attends and branch.units >= FEWEST_NEURONS


def feed_forward_layers(network: Network) -> dict[str, Branch]:
    """By their paths, in the order in which they run."""
    found: dict[str, Branch] = {}
    for node in network.body.graph.find_nodes(op="call_module"):
        modules = network.body.get_submodule(node.target).named_modules(prefix=f"body.{node.target}")
        found |= {path: module for path, module in modules if isinstance(module, Branch) and is_wide(module)}
    return found


def predecessors(network: Network) -> dict[str, str]:
    """By name, the layer before each that works on the same tokens, and can hand its best experts on."""
    found = {layer.name: layer.follows for layer in network.find(FeedForward).values() if layer.follows}
    for stack in network.find(Stack).values():
        for sublayers in (stack.sublayers[: stack.first_only_from], stack.sublayers[stack.first_only_from :]):
            names = [sublayer.name for sublayer in sublayers if is_wide(sublayer)]
            found |= dict(zip(names[1:], names, strict=False))
    return found
