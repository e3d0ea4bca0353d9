"""Recording what a network's modules take in and give out while it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

_Key = TypeVar("_Key")


@dataclass
class Call:
    arguments: tuple[Any, ...]
    output: Any = None

    @property
    def input(self) -> Tensor:
        return self.arguments[0]


@contextmanager
def recording(
    modules: Mapping[_Key, nn.Module], on_call: Callable[[_Key, Call], None] | None = None, *, gradients: bool = False
) -> Iterator[dict[_Key, Call]]:
    """While this is open, the dict holds each module's latest call; or `on_call` gets each, and none is kept.

    With `gradients`, each module's input is a tensor of its own, so that the gradient for it can be asked for.
    """
    calls: dict[_Key, Call] = {}

    def before(key: _Key, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        first, *others = arguments
        calls[key] = Call((first.view_as(first).requires_grad_() if gradients else first, *others))
        return calls[key].arguments

    def after(key: _Key, _: nn.Module, __: tuple[Any, ...], output: Any) -> None:
        calls[key].output = output
        if on_call:
            on_call(key, calls.pop(key))

    with ExitStack() as hooks:
        for key, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, key)))
            hooks.enter_context(module.register_forward_hook(partial(after, key)))
        yield calls


def modules_at(network: nn.Module, paths: Iterable[str]) -> dict[str, nn.Module]:
    return {path: network.get_submodule(path) for path in paths}


class _Arrived(Exception):
    pass


def first_call(module: nn.Module, run: Callable[[], Any]) -> Call:
    """What `run` first gives to this module. It is stopped there."""

    def stop(*_: Any) -> None:
        raise _Arrived

    with recording({module: module}) as calls, module.register_forward_pre_hook(stop), suppress(_Arrived):
        run()
    return calls[module]
