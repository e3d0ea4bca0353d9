"""Taking a job from dense layers to experts, on time, and exporting the mixture."""

import math
import time
from contextlib import closing
from itertools import islice

import numpy as np

from paring.errors import InputError
from paring.experts.convert import measure_harm, routing_of, share_out, split_network
from paring.experts.refine import measure_use, refine
from paring.experts.routers import router_cost
from paring.experts.samples import sample_inputs
from paring.experts.skips import make_up_for_skips
from paring.experts.split import Wish, neurons_of
from paring.graph.experts import Experts
from paring.graph.feed_forward import FEWEST_NEURONS, feed_forward_layers, lift_feed_forwards
from paring.graph.markers import marking
from paring.graph.network import Network
from paring.options import ExpertOptions
from paring.pipeline import describe
from paring.pipeline.checking import Candidate
from paring.pipeline.dispatch import choose_dispatch
from paring.pipeline.pricing import typical_feed
from paring.pipeline.start import Run
from paring.pipeline.steering import Steering
from paring.report.measurements import Mixture
from paring.runtime.manifest import MODEL_FILE
from paring.train.devices import run_network
from paring.train.lessons import Lessons, new_batches, shuffled_batches
from paring.train.loop import Period
from paring.train.rates import thawed
from paring.train.retrain import Limits
from paring.train.teacher import Teacher

_SAMPLE_BATCHES, _MOST_BATCHES = 4, 48
_CALIBRATING_PASSES = 7  # what a batch costs while the layers are split and refitted, in dense passes
_CALIBRATING_SHARE, _SENSITIVITY_SHARE, _STEERING_SHARE = 0.2, 0.04, 0.005  # of the time
_USUAL_STEPS = 1000
# Small experts lose less, and large ones run faster once each gets several tokens.
_FEW_TOKENS, _SIZE_FOR_FEW, _SIZE_FOR_MANY = 8, 32, 128


class Splitter:
    def __init__(self, run: Run, options: ExpertOptions) -> None:
        job, original, device = run.job, run.original, run.device
        self._job, self._options, self._progress = job, options, run.progress
        self._folders, self._journal = run.folders, run.journal
        if original.network.find(Experts):
            raise InputError(f"{job.source.origin.name} already has experts. Start from the dense model.")
        self.dense = original.network.copy(sharing=original.network)
        lift_feed_forwards(self.dense, original.exporter.example, chained=options.router == "chain")
        if not feed_forward_layers(self.dense):
            raise InputError(
                f"{job.source.origin.name} has no feed-forward layer to split: two linear layers with at least "
                f"{FEWEST_NEURONS} ReLU, GELU, SiLU or gated neurons between them. Use paring distill or quantize."
            )
        self._exporter = original.exporter.of(self.dense)
        self._exporter.prepare(self.dense)
        self._original, self.dense = original, self.dense.to(device)
        self._generator = np.random.default_rng(options.seed)
        self._sample = list(islice(shuffled_batches(job.train, job.encoder, self._generator, device), _SAMPLE_BATCHES))
        self._teacher = Teacher(self.dense, job.task, self._sample)
        self._steering = Steering(job, self._teacher, max(2.0, _STEERING_SHARE * options.seconds))
        self._held_out = list(
            islice(shuffled_batches(job.validation, job.encoder, self._generator, device), _MOST_BATCHES // 6)
        )
        self.notes: list[str] = []
        self.mixtures: list[Mixture] = []

    def unsplit(self) -> Candidate:
        """With the exact savings that the mixture has too, so that the report shows what experts add."""
        file = self._original.exporter.write(self._original.network, next(self._folders) / MODEL_FILE)
        return Candidate("dense, exact savings", self._original.network, file, [])

    def candidate(self, period: Period) -> Candidate:
        network, steps = self._journal.recall("mixture") or self.converted(period), list[str]()
        self._journal.keep({"mixture": network})
        started, job = time.monotonic(), self._job
        self._progress("Timing the ways to run the experts")
        samples = sample_inputs(self.dense, self._sample[:1])
        choose_dispatch(network, samples, self.served_tokens(), job.options.serve_threads, next(self._folders))
        finishing = 2 * (time.monotonic() - started) + 4 * _SAMPLE_BATCHES * self._teacher.seconds_per_batch
        if self._options.refine_seconds and self._options.active < 1:
            network, steps = self._refined(network, Period.lasting(period.left() - finishing))
        self._progress("Exporting the mixture")
        self.mixtures = self._described(network)
        file = self._exporter.write(network, next(self._folders) / MODEL_FILE)
        steps = [*describe.steps(self.dense, network, retrained=False), *steps]
        return Candidate("experts", network, file, steps)

    def served_tokens(self) -> dict[str, int]:
        """What each layer gets in a typical call."""
        counts, feed = {}, typical_feed(self._job)
        paths = {f"{path}.expand": path for path in feed_forward_layers(self.dense)}
        with marking(self.dense, paths, lambda path, inputs, _: counts.update({paths[path]: len(inputs)})):
            run_network(self.dense, feed)
        most = int(feed["attention_mask"].sum()) if "attention_mask" in feed else math.inf
        return {path: int(min(number, most)) for path, number in counts.items()}  # without a stack's filler tokens

    def converted(self, period: Period) -> Network:
        """The mixture before any gradient step."""
        job, options, each = self._job, self._options, self._teacher.seconds_per_batch
        affordable = _CALIBRATING_SHARE * (1 if options.refine_seconds else 2.5) * period.left() / each
        number = int(np.clip(affordable / _CALIBRATING_PASSES, _SAMPLE_BATCHES, _MOST_BATCHES))
        batches = list(islice(new_batches(job.train, job.encoder, self.dense, self._generator), number))
        few = list(self.served_tokens().values())[0 if not self.dense.caches else -1] <= _FEW_TOKENS
        wish = Wish(options.active, options.router, options.expert_size or (_SIZE_FOR_FEW if few else _SIZE_FOR_MANY))
        network, splits = split_network(self.dense, wish, batches, options.seed, self._progress)
        if options.active == 1:
            return network
        held_out = self._held_out[: max(2, number // 6)]
        probed = self._held_out[: int(np.clip(_SENSITIVITY_SHARE * period.left() / (each * len(splits)), 1, 4))]
        harm = measure_harm(network, self.dense, job.task, probed, self._progress)
        # The sensitivities rest on few rows, so they are trusted only as far as they help on others.
        shares = {trust: network.copy(sharing=network) for trust in (0.5, 1.0)}
        for trust, trial in shares.items():
            share_out(trial, options.active, splits, {path: max(it, 0.0) ** trust for path, it in harm.items()})
        network = min([network, *shares.values()], key=self._steering.divergence)
        make_up_for_skips(network, self.dense, batches, held_out, self._progress)
        return network

    def _refined(self, network: Network, period: Period) -> tuple[Network, list[str]]:
        job, options, teacher = self._job, self._options, self._teacher
        done = self._journal.fact("refining") or 0.0
        period = period.next(options.refine_seconds * (1.001 - done))
        if period.left() < 30 * teacher.seconds_per_batch:
            self.notes.append("Nothing was refined: the time left no room for it. Allow more.")
            return network, []
        student = thawed(network)
        teacher.enrol(student)
        limits = Limits(period, _USUAL_STEPS if options.refine is None else math.inf)
        keeping = self._journal.keeping(
            "refining", {"mixture": student}, self._journal.resumed("refining", period), self._progress
        )
        with closing(Lessons(teacher, job.train, job.encoder, options.seed + int(self._journal.spent))) as lessons:
            gained = refine(student, lessons, error=self._steering.divergence, limits=limits, progress=keeping)
        if not gained and not done:
            self.notes.append("Refining gained nothing on the held-out rows, so the computed mixture is kept.")
            return network, []
        student.drop_readouts()
        return student, [f"The model and its routers were then refined on {lessons.count:,} batches, without labels."]

    def _described(self, network: Network) -> list[Mixture]:
        uses, found = measure_use(network, self._held_out[:_SAMPLE_BATCHES]), []
        for layer in feed_forward_layers(network).values():
            assert layer.experts
            routing, use = routing_of(layer), uses[layer.experts]
            cost = router_cost(routing, neurons_of(layer), layer.expand.weight.shape[1], len(layer.project.weight))
            found.append(Mixture(layer.name, routing, use.shares, use.recall, cost))
        return found
