"""A network as a chain of blocks, each of which can be run, and trained, without the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, fx

from paring.ir.attention import Attention
from paring.ir.layers import Add, Layer
from paring.ir.network import Batch, Network
from paring.ir.packing import Flow
from paring.ir.quantized import QuantizedLayer
from paring.ir.stack import Stack
from paring.ir.sublayer import Branch, FeedForward
from paring.ir.trace import reachable

Stream = Tensor | Flow | None  # the one value that passes from block to block; None before the first


@dataclass(frozen=True)
class Block:
    """A residual branch, or a layer on its own. It serves the network that it came from, and all its copies.

    Whatever doesn't depend on a layer, such as a mask, each block works out from the batch again.
    """

    graph: fx.Graph
    layers: dict[str, str]  # path to name, in the order in which they run
    sums: list[str]
    last: bool

    def __call__(self, network: Network, batch: Batch, stream: Stream) -> Stream:
        interpreter = fx.Interpreter(network.body, graph=self.graph)
        interpreter.extra_traceback = False
        return interpreter.run(stream, *(batch[name] for name in network.input_names))


def stream_values(stream: Stream) -> Tensor:
    """A stream's numbers, without filler tokens."""
    assert stream is not None
    return stream.values[: stream.packing.count] if isinstance(stream, Flow) else stream


def run_blocks(blocks: list[Block], network: Network, batch: Batch, stream: Stream = None) -> Tensor:
    """The network's output, from the stream that enters the first of `blocks`."""
    for block in blocks:
        stream = block(network, batch, stream)
    return stream_values(stream)


def split_into_blocks(network: Network) -> list[Block]:
    """Cut just before each layer, wherever a single value carries all that earlier layers have done."""
    graph, layers = _spelled_out(network)
    carried = reachable(layers, lambda node: node.users)
    nodes = [node for node in graph.nodes if node in carried]
    positions = {node: position for position, node in enumerate(nodes)}
    # A part that runs twice must lie in one block, to be calibrated on all that it sees.
    last_run = {path: positions[node] for node, paths in layers.items() for path in paths}
    cuts: dict[int, tuple[int, fx.Node]] = {}
    live: set[fx.Node] = set()
    done = busy_until = 0
    for position, node in enumerate(nodes[:-1]):
        live = {value for value in (*live, node) if max(map(positions.__getitem__, value.users)) > position}
        done += node in layers
        busy_until = max([busy_until, *(last_run[path] for path in layers.get(node, ()))])
        if len(live) == 1 and busy_until <= position and done < len(layers) and _gives_stream(*live):
            cuts[done] = position + 1, min(live)
    bounds = [(0, None), *cuts.values(), (len(nodes) - 1, graph.output_node().all_input_nodes[0])]
    return [
        _block(network, graph, set(nodes[start:end]), entry, exit, layers, last=end == len(nodes) - 1)
        for (start, entry), (end, exit) in pairwise(bounds)
        if layers and exit
    ]


def _gives_stream(node: fx.Node) -> bool:
    """Not a size, a mask or a list of pieces."""
    returns = getattr(getattr(node.target, "_schema", None), "returns", None)
    return returns is None or [str(item.type) for item in returns] == ["Tensor"]


def _spelled_out(network: Network) -> tuple[fx.Graph, dict[fx.Node, dict[str, str]]]:
    """The graph for the first output, with a node for each sublayer; and each node's layers."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    layers: dict[fx.Node, dict[str, str]] = {}
    for node in network.body.graph.nodes:
        part = network.body.get_submodule(node.target) if node.op == "call_module" else None
        if node.op == "output":
            graph.output(copies[node.all_input_nodes[0]])
        elif isinstance(part, Stack):
            stack, arguments = graph.get_attr(node.target), tuple(map(copies.__getitem__, node.args))
            for method, extra, paths in _stack_steps(part, f"body.{node.target}"):
                copies[node] = graph.call_method(method, (stack, *arguments, *extra))
                layers[copies[node]], arguments = paths, (copies[node],)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if isinstance(part, Layer | QuantizedLayer):
                layers[copies[node]] = {f"body.{node.target}": node.meta["name"]}
            elif isinstance(part, FeedForward):
                layers[copies[node]] = _branch_layers(part, f"body.{node.target}")
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return graph, {node: layers[node] for node in graph.nodes if layers.get(node)}


def _stack_steps(stack: Stack, path: str) -> Iterator[tuple[str, tuple[int, ...], dict[str, str]]]:
    yield "enter", (), {f"{path}.entry": "into the narrowed stream"} if stack.entry else {}
    for index, sublayer in enumerate(stack.sublayers):
        yield "step", (index,), _branch_layers(sublayer, f"{path}.layers.{index}") if sublayer.units else {}
    yield "leave", (), {f"{path}.exit": "out of the narrowed stream"} if stack.exit else {}


def _branch_layers(branch: Branch, path: str) -> dict[str, str]:
    roles = {f"experts.{side}": role for side, role in branch.experts.layers().items()} if branch.experts else {}
    if isinstance(branch.mixer, Attention) and branch.mixer.memory:
        roles |= {"expand": "queries", "mixer.memory": "keys and values"}
    else:
        roles["expand"] = "queries, keys and values" if branch.attends else "neurons"
    names = {f"{path}.{side}": f"{role} for {branch.name}" for side, role in roles.items()}
    return names | {f"{path}.project": branch.name}


def _block(
    network: Network,
    whole: fx.Graph,
    own: set[fx.Node],
    entry: fx.Node | None,
    exit: fx.Node,
    layers: dict[fx.Node, dict[str, str]],
    last: bool,
) -> Block:
    needed = reachable([exit], lambda node: [] if node is entry else node.all_input_nodes) - {entry}
    graph = fx.Graph()
    copies: dict[fx.Node | None, fx.Node] = {entry: graph.placeholder("entering_stream")}
    for node in whole.nodes:
        if node in needed or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[exit])
    calls = [f"body.{node.target}" for node in sorted(own) if node.op == "call_module"]
    return Block(
        graph,
        {path: name for node in sorted(own) for path, name in layers.get(node, {}).items()},
        [path for path in calls if isinstance(network.get_submodule(path), Add)],
        last,
    )
