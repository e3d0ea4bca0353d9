"""Markers: what a network's parts take in and give out while it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from paring.ir.network import Network


@contextmanager
def marking(network: Network, paths: Iterable[str], mark: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """While this is open, `mark` gets the path, first input and output of each of these parts that runs."""

    def hook(path: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        mark(path, inputs[0], output)

    with ExitStack() as markers:
        for path in paths:
            markers.enter_context(network.get_submodule(path).register_forward_hook(partial(hook, path)))
        yield


@contextmanager
def outputs_of(network: Network, paths: Iterable[str]) -> Iterator[dict[str, list[Tensor]]]:
    """While this is open, the dict collects these parts' outputs: one for each time that a part runs."""
    outputs: dict[str, list[Tensor]] = defaultdict(list)
    with marking(network, paths, lambda path, _, output: outputs[path].append(output)):
        yield outputs


class _Arrived(Exception):
    pass


def arguments_of(part: nn.Module, run: Callable[[], Any]) -> tuple[Any, ...]:
    """What `run` first gives to this part. It is stopped there."""
    seen: list[tuple[Any, ...]] = []

    def stop(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        seen.append(arguments)
        raise _Arrived

    with part.register_forward_pre_hook(stop), suppress(_Arrived):
        run()
    return seen[0]


def input_of(part: nn.Module, run: Callable[[], Any]) -> Tensor:
    return arguments_of(part, run)[0]
