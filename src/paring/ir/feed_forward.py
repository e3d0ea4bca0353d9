"""Feed-forward layers outside the stacks, found by data flow: in decoders, gated encoders and plain networks."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from paring.ir.capture.single_layers import replace
from paring.ir.experts import ACTIVATIONS, Experts, Neurons
from paring.ir.layers import Linear
from paring.ir.network import Network
from paring.ir.stack import Stack, Sublayer
from paring.ir.trace import Trace, data_inputs, reachable

FEWEST_NEURONS = 64
_LEAST_SHARE_OF_THE_LARGEST = 0.25  # a classifier's head looks like a small feed-forward layer


class FeedForward(nn.Module):
    """project(mixer(expand(x))). One that `hands_on` adds a last channel, with each token's best expert."""

    def __init__(self, name: str, expand: Linear, mixer: Neurons, project: Linear) -> None:
        super().__init__()
        self.name, self.expand, self.mixer, self.project = name, expand, mixer, project
        self.experts: Experts | None = None
        self.follows: str | None = None
        self.hands_on = False

    def forward(self, inputs: Tensor, before: Tensor | None = None) -> Tensor:
        """`before` is the output of the layer that it follows."""
        tokens = inputs.flatten(0, -2)
        if self.experts:
            previous = None if before is None else before[..., -1].flatten().long()
            outputs, best = self.experts(tokens, self.expand, self.project, previous)
        else:
            outputs, best = self.project(self.mixer(self.expand(tokens))), tokens.new_zeros(len(tokens))
        outputs = torch.cat([outputs.float(), best[:, None].float()], 1) if self.hands_on else outputs
        return outputs.unflatten(0, inputs.shape[:-1])


Branch = FeedForward | Sublayer


@dataclass(frozen=True)
class _Found:
    branch: FeedForward
    expand: fx.Node
    project: fx.Node


def feed_forward_layers(network: Network) -> dict[str, Branch]:
    """By their paths, in the order in which they run."""
    found: dict[str, Branch] = {}
    for node in network.body.graph.find_nodes(op="call_module"):
        part, path = network.body.get_submodule(node.target), f"body.{node.target}"
        if isinstance(part, FeedForward):
            found[path] = part
        elif isinstance(part, Stack):
            layers = enumerate(part.sublayers)
            found |= {f"{path}.layers.{index}": it for index, it in layers if not it.attends and _is_wide(it)}
    return found


def predecessors(network: Network) -> dict[str, str]:
    """By name, the layer before each that works on the same tokens, and can hand its best experts on."""
    found = {it.name: it.follows for it in network.find(FeedForward).values() if it.follows}
    for stack in network.find(Stack).values():
        for layers in (stack.sublayers[: stack.first_only_from], stack.sublayers[stack.first_only_from :]):
            names = [it.name for it in layers if not it.attends and _is_wide(it)]
            found |= dict(zip(names[1:], names, strict=False))
    return found


@torch.no_grad()
def lift_feed_forwards(
    network: Network, example: dict[str, Tensor], chained: bool, only: Collection[str] | None = None
) -> None:
    """Make a part of each one that is worth splitting, or of those named, in place."""
    body = network.body
    trace = Trace(body, (value.to(network.device) for value in example.values()))
    found = list(_find(body, trace))
    sizes = [_weights(it) for it in (*feed_forward_layers(network).values(), *(item.branch for item in found))]
    if only is None:
        only = [it.branch.name for it in found if _weights(it.branch) >= _LEAST_SHARE_OF_THE_LARGEST * max(sizes)]
    calls: list[tuple[_Found, fx.Node]] = []
    for item in (it for it in found if it.branch.name in only):
        inputs = tuple(item.expand.all_input_nodes)
        if chained and calls and trace[calls[-1][0].project].shape[:-1] == trace[item.project].shape[:-1]:
            item.branch.follows, inputs = calls[-1][0].branch.name, (*inputs, _hand_on(body, *calls[-1]))
        name = re.sub(r"\W", "_", f"feed_forward_{item.branch.name}")
        calls.append((item, replace(body, item.project, name, item.branch, inputs)))
    body.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    for item, _ in calls:
        for node in (item.expand, item.project):
            delattr(body, str(node.target))
    body.recompile()


def _hand_on(body: fx.GraphModule, item: _Found, call: fx.Node) -> fx.Node:
    item.branch.hands_on = True
    with body.graph.inserting_after(call):
        outputs = body.graph.call_function(torch.ops.aten.slice.Tensor, (call, -1, 0, -1))
    call.replace_all_uses_with(outputs, lambda user: user is not outputs)
    return call


def _is_wide(branch: Branch) -> bool:
    return branch.project.weight.shape[1] >= FEWEST_NEURONS


def _weights(branch: Branch) -> int:
    return branch.expand.weight.numel() + branch.project.weight.numel()


def _find(body: fx.GraphModule, trace: Trace) -> Iterator[_Found]:
    """Each layer is in at most one, so a plain stack of them is taken in pairs."""
    calls = body.graph.find_nodes(op="call_module")
    counts = Counter(node.target for node in calls)
    free = {it for it in calls if counts[it.target] == 1 and isinstance(body.get_submodule(it.target), Linear)}
    for project in sorted(free):
        region = reachable(project.all_input_nodes, lambda it: [] if it.op == "call_module" else data_inputs(it))
        sources = [node for node in region if node.op in ("call_module", "placeholder")]
        if len(sources) != 1 or (expand := sources[0]) not in free:
            continue
        inside = region & reachable([expand], lambda node: node.users)
        closed = all(user in inside or user is project for node in inside for user in node.users)
        if closed and trace[expand].shape[:-1] == trace[project].shape[:-1] and trace[expand].ndim > 1:
            branch = _read(body, trace, expand, project)
            if branch and _is_wide(branch):
                free -= {expand, project}
                yield _Found(branch, expand, project)


def _read(body: fx.GraphModule, trace: Trace, expand: fx.Node, project: fx.Node) -> FeedForward | None:
    """What lies between the two is told by probing it, far beyond its usual range."""
    first, last = (getattr(body, str(node.target)) for node in (expand, project))
    width, generator = last.weight.shape[1], torch.Generator().manual_seed(0)
    probe = (3 * torch.randn(trace[expand].shape, generator=generator) ** 3).to(trace[expand])
    seen = trace.rerun(project.all_input_nodes[0], {expand: probe})
    rows = torch.arange(len(first.weight))
    orders = [rows]
    if gated := len(rows) == 2 * width:
        orders += [halves.T.flatten() for halves in (rows.view(2, -1), rows.view(2, -1).flip(0))]
    for order, activation in ((order, activation) for order in orders for activation in ACTIVATIONS):
        given = (neurons := Neurons(activation, gated))(probe[..., order])
        if given.shape == seen.shape and torch.allclose(given, seen, rtol=1e-4, atol=1e-4):
            return FeedForward(project.meta["name"], Linear(first.weight[order], first.bias[order]), neurons, last)
    return None
