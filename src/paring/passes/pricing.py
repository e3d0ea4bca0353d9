"""What each part of a network costs: in weights, or in milliseconds here or on a target machine."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from paring.backends.latency_table import LatencyTable, Timing, Work
from paring.backends.onnx.profile import profiled_sizes, time_kernels
from paring.ir.channels import ChannelGroup, length
from paring.ir.counting import count_weights
from paring.ir.layers import Convolution, Layer
from paring.ir.network import Network
from paring.ir.recording import marking
from paring.ir.stack import Flow, Sublayer
from paring.passes.job import Job, typical_feed
from paring.passes.latency import PriceList
from paring.passes.prices import Part, Price, unit_step
from paring.report.measurements import describe_machine
from paring.train.devices import run_network
from paring.train.hints import watch
from paring.train.schedule import Schedule

_SECONDS_FOR_A_KERNEL = 0.02


def weight_prices(network: Network, tables: bool) -> dict[Part, Price]:
    prices: dict[Part, Price] = {
        sublayer: Price(0, 0, sublayer.mixer.size * sublayer.width * (4 if sublayer.attends else 2))
        for sublayer, _ in network.sublayers()
    }
    works = _works(network, {}, integer=False)
    prices |= _channel_group_prices(network, works, lambda work: float(work.amounts()[2]))
    return _adding_up(prices, count_weights(network, tables))


class Latency:
    """Prices for a network and its pruned descendants, as the job will serve them.

    A target's prices are those measured here, scaled by how its kernels' times differ from this machine's.
    """

    def __init__(self, network: Network, job: Job, scratch: Path, integer: bool, schedule: Schedule) -> None:
        self._integer, self._target, threads = integer, job.target, job.options.serve_threads
        self._places: dict[str, int] = {}

        def mark(path: str, _: Tensor, output: Tensor) -> None:
            self._places[path] = output.numel() // len(network.find(Layer)[path].weight)

        loose = [f"body.{name}" for name in _loose(network)]
        with watch(network, list(network.find(Sublayer))[:1]) as states, marking(network, loose, mark):
            run_network(network, typical_feed(job))
        masks = [state.packing.mask.cpu().numpy() for state in states.values() if isinstance(state, Flow)]
        self._mask = masks[0] if masks else np.ones((1, 1), bool)
        schedule = schedule.within("integer prices" if integer else "float prices")
        self._sublayers = PriceList(network, self._mask, threads, scratch, integer, schedule)
        timings: list[Timing] = []
        for kind in sorted({work.kind for work in self._all_works(network)}):
            works = list(profiled_sizes(kind, integer))
            times = schedule.numbers(kind, partial(time_kernels, works, threads, _SECONDS_FOR_A_KERNEL))
            timings += map(Timing, works, times)
        self._here = LatencyTable(describe_machine(threads), timings)

    def __call__(self, network: Network) -> dict[Part, Price]:
        prices: dict[Part, Price] = dict(self._sublayers(network).items())
        for sublayer, narrow in network.sublayers() if self._target else ():
            prices[sublayer] = self._on_target(sublayer, narrow, prices[sublayer])
        table, works = self._target or self._here, _works(network, self._places, self._integer)
        channel_groups = _channel_group_prices(network, works, table.milliseconds)
        return prices | _adding_up(channel_groups, sum(map(table.milliseconds, works.values())))

    def slowdown(self, network: Network) -> float:
        """The network's time on the target, as a multiple of its time here."""
        works = list(self._all_works(network))
        return _total(self._target or self._here, works) / _total(self._here, works)

    def _on_target(self, sublayer: Sublayer, narrow: bool, price: Price) -> Price:
        assert self._target
        few, many = (self._sublayer_works(sublayer, narrow, unit_step(sublayer) * times) for times in (1, 16))
        (there, there_many), (here, here_many) = (
            (_total(it, few), _total(it, many)) for it in (self._target, self._here)
        )
        per_unit = price.per_unit * (there_many - there) / (here_many - here)
        return Price(price.base * there / here, price.fixed * there / here, per_unit)

    def _sublayer_works(self, sublayer: Sublayer, narrow: bool, units: int) -> list[Work]:
        tokens, inner = int(self._mask.sum()), units * sublayer.mixer.size
        places, work = len(self._mask) if narrow else tokens, partial(Work, "matrix", self._integer)
        first = work(tokens, sublayer.width, 3 * inner) if sublayer.attends else work(places, sublayer.width, inner)
        return [first, work(places, inner, sublayer.width)]

    def _all_works(self, network: Network) -> Iterator[Work]:
        yield from _works(network, self._places, self._integer).values()
        for sublayer, narrow in network.sublayers():
            yield from self._sublayer_works(sublayer, narrow, sublayer.units) if sublayer.units else ()


def _total(table: LatencyTable, works: list[Work]) -> float:
    return sum(map(table.milliseconds, works))


def _loose(network: Network) -> dict[str, Layer]:
    """The layers outside the sublayers."""
    return {name: part for name, part in network.body.named_children() if isinstance(part, Layer)}


def _works(network: Network, places: Mapping[str, int], integer: bool) -> dict[str, Work]:
    works = {}
    for name, layer in _loose(network).items():
        (outputs, inputs), taps = layer.weight.shape[:2], layer.weight.shape[2:].numel()
        work = Work("matrix", integer, places.get(f"body.{name}", 1), inputs, outputs, taps)
        if isinstance(layer, Convolution):
            work = replace(work, kind="depthwise" if inputs == 1 < layer.form.groups else "convolution")
        works[name] = work
    return works


def _channel_group_prices(
    network: Network, works: Mapping[str, Work], cost: Callable[[Work], float]
) -> dict[Part, Price]:
    """A unit costs what it adds to every layer that writes or reads it, as long as the other channel groups stay."""

    def per_unit(group: ChannelGroup) -> float:
        unit, total = dict.fromkeys(network.channels, 0) | {group.name: group.size}, 0.0
        for name, work in works.items():
            written, read = (
                length(it.get(name, ()), unit) for it in (network.coupling.writers, network.coupling.readers)
            )
            if written or read:
                groups = getattr(network.body, name).form.groups
                total += cost(replace(work, outputs=work.outputs + written, inputs=work.inputs + read / groups)) - cost(
                    work
                )
        return total

    return {group: Price(0, 0, per_unit(group)) for group in network.channel_groups()}


def _adding_up(prices: dict[Part, Price], total: float) -> dict[Part, Price]:
    """The first part's base makes up the difference."""
    rest = total - sum(price.of(part.units) for part, price in prices.items())
    return prices | {part: replace(prices[part], base=prices[part].base + rest) for part in list(prices)[:1]}
