"""What each part of a network costs: in weights, or in milliseconds here or on a target machine."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from paring.backends.latency_table import LatencyTable, Timing, Work, profiled_sizes
from paring.ir.attention import Attention
from paring.ir.channels import ChannelGroup, length
from paring.ir.counting import count_weights
from paring.ir.layers import Convolution, Layer
from paring.ir.network import Network
from paring.ir.recording import Call, recording
from paring.ir.sublayer import Sublayer
from paring.passes.job import Job, typical_feed
from paring.passes.prices import Part, Price, unit_step
from paring.passes.sublayer_prices import SublayerPrices
from paring.report.measurements import describe_machine
from paring.train.devices import run_network
from paring.train.schedule import Schedule


def weight_prices(network: Network, tables: bool) -> dict[Part, Price]:
    prices: dict[Part, Price] = {
        sublayer: Price(0, 0, _weights_of_a_unit(sublayer)) for sublayer, _ in network.sublayers()
    }
    works = _works(network, {}, integer=False)
    prices |= _channel_group_prices(network, works, lambda work: float(work.amounts()[2]))
    return _adding_up(prices, count_weights(network, tables))


class Latency:
    """Prices for a network and its pruned descendants, as the job will serve them.

    A target's prices are those measured here, scaled by how its kernels' times differ from this machine's.
    """

    def __init__(self, network: Network, job: Job, integer: bool, schedule: Schedule) -> None:
        self._integer, self._target, threads = integer, job.target, job.options.serve_threads
        layers, last = _loose(network), [sublayer for sublayer, _ in network.sublayers()][-1:]
        self._positions = Counter[str]()

        def count(name: str, call: Call) -> None:
            self._positions[name] += call.output.numel() // len(layers[name].weight)

        with recording(layers, count), recording(dict(enumerate(last))) as sublayer_calls:
            run_network(network, typical_feed(job))
        self._mask = sublayer_calls[0].arguments[1].mask.cpu().numpy() if last else np.ones((1, 1), bool)
        schedule = schedule.within("integer prices" if integer else "float prices")
        self._sublayers = SublayerPrices(job.backend, network, self._mask, integer, schedule)
        timings: list[Timing] = []
        for kind in sorted({work.kind for work in self._all_works(network)}):
            works = list(profiled_sizes(kind, integer))
            times = schedule.numbers(kind, partial(job.backend.time_layers, works))
            timings += map(Timing, works, times)
        self._here = LatencyTable(describe_machine(threads), timings)

    def __call__(self, network: Network) -> dict[Part, Price]:
        prices: dict[Part, Price] = dict(self._sublayers(network).items())
        for sublayer, first_only in network.sublayers() if self._target else ():
            prices[sublayer] = self._on_target(sublayer, first_only, prices[sublayer])
        table, works = self._target or self._here, _works(network, self._positions, self._integer)
        channel_groups = _channel_group_prices(network, works, table.milliseconds)
        return prices | _adding_up(channel_groups, sum(map(table.milliseconds, works.values())))

    def slowdown(self, network: Network) -> float:
        """The network's time on the target, as a multiple of its time here."""
        works = list(self._all_works(network))
        return _total(self._target or self._here, works) / _total(self._here, works)

    def _on_target(self, sublayer: Sublayer, first_only: bool, price: Price) -> Price:
        assert self._target
        few, many = (self._sublayer_works(sublayer, first_only, unit_step(sublayer) * times) for times in (1, 16))
        (there, there_many), (here, here_many) = (
            (_total(table, few), _total(table, many)) for table in (self._target, self._here)
        )
        per_unit = price.per_unit * (there_many - there) / (here_many - here)
        return Price(price.base * there / here, price.fixed * there / here, per_unit)

    def _sublayer_works(self, sublayer: Sublayer, first_only: bool, units: int) -> list[Work]:
        tokens, inner = int(self._mask.sum()), units * sublayer.mixer.size
        positions, work = len(self._mask) if first_only else tokens, partial(Work, "matrix", self._integer)
        first = work(tokens if sublayer.attends else positions, sublayer.width, units * sum(sublayer.mixer.input_sizes))
        return [first, work(positions, inner, sublayer.width)]

    def _all_works(self, network: Network) -> Iterator[Work]:
        yield from _works(network, self._positions, self._integer).values()
        for sublayer, first_only in network.sublayers():
            yield from self._sublayer_works(sublayer, first_only, sublayer.units) if sublayer.units else ()


def _weights_of_a_unit(sublayer: Sublayer) -> int:
    mixer = sublayer.mixer
    of_memory = (
        2 * mixer.head_size * mixer.memory.weight.shape[1] if isinstance(mixer, Attention) and mixer.memory else 0
    )
    of_distances = (
        sum(table.shape[1:].numel() for table in mixer.distance_tables) if isinstance(mixer, Attention) else 0
    )
    return (sum(mixer.input_sizes) + mixer.size) * sublayer.width + of_memory + of_distances


def _total(table: LatencyTable, works: list[Work]) -> float:
    return sum(map(table.milliseconds, works))


def _loose(network: Network) -> dict[str, Layer]:
    """The layers outside the sublayers."""
    return {name: part for name, part in network.body.named_children() if isinstance(part, Layer)}


def _works(network: Network, positions: Mapping[str, int], integer: bool) -> dict[str, Work]:
    works = {}
    for name, layer in _loose(network).items():
        (outputs, inputs), taps = layer.weight.shape[:2], layer.weight.shape[2:].numel()
        work = Work("matrix", integer, positions.get(name, 1), inputs, outputs, taps)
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
                length(layouts.get(name, ()), unit) for layouts in (network.coupling.writers, network.coupling.readers)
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
