"""The one pass of `experts`: feed-forward layers as mixtures, with the share on that was asked for."""

import copy
import math
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from paring.errors import InputError
from paring.ir.blocks import split_into_blocks
from paring.ir.capture.feed_forward import lift_feed_forwards
from paring.ir.experts import Experts
from paring.ir.feed_forward import FEWEST_NEURONS, feed_forward_layers
from paring.ir.network import Network
from paring.ir.recording import recording
from paring.ir.sublayer import Branch
from paring.moe.convert import routing_of, share_out, split_network
from paring.moe.refine import measure_use, refine
from paring.moe.routers import router_cost
from paring.moe.samples import sample_inputs
from paring.moe.skips import make_up_for_skips
from paring.moe.split import SplitConfig, neurons_of
from paring.options import ExpertOptions
from paring.passes import describe
from paring.passes.candidate import Candidate
from paring.passes.job import typical_feed
from paring.passes.run import Run
from paring.report.measurements import Mixture
from paring.train.devices import mixed_precision, run_network
from paring.train.learning_rates import unfrozen
from paring.train.loader import TeacherLoader, new_batches, shuffled_batches
from paring.train.schedule import Deadline
from paring.train.sensitivity import measure_sensitivity
from paring.train.teacher import Teacher

_SAMPLE_BATCHES, _MOST_BATCHES = 4, 48
_CALIBRATING_PASSES = 7  # what a batch costs while the layers are split and refitted, in dense passes
_CALIBRATING_SHARE, _SENSITIVITY_SHARE = 0.2, 0.04  # of the time
USUAL_STEPS = 1000
# Small experts lose less, and large ones run faster once each gets several tokens.
_FEW_TOKENS, _SIZE_FOR_FEW, _SIZE_FOR_MANY = 8, 32, 128


class Splitter:
    def __init__(self, run: Run, options: ExpertOptions) -> None:
        job, original, device = run.job, run.original, run.device
        self._job, self._options, self._progress = job, options, run.progress
        self._run, self._checkpoint = run, run.checkpoint
        if original.network.find(Experts):
            raise InputError(f"{job.source.origin.name} already has experts. Start from the dense model.")
        self.dense = run.network.copy(sharing=run.network)
        lift_feed_forwards(self.dense, original.exporter.example, chained=options.router == "chain")
        if not feed_forward_layers(self.dense):
            raise InputError(
                f"{job.source.origin.name} has no feed-forward layer to split: two linear layers with at least "
                f"{FEWEST_NEURONS} ReLU, GELU, SiLU or gated neurons between them. Use paring distill or quantize."
            )
        self._exporter = job.backend.exporter(self.dense, original.exporter.example, job.task)
        self._exporter.prepare(self.dense)
        self._generator = np.random.default_rng(options.seed)
        self._sample = list(islice(shuffled_batches(job.train, job.encoder, self._generator, device), _SAMPLE_BATCHES))
        self._teacher = Teacher(self.dense, job.task, self._sample)
        self._held_out = list(
            islice(shuffled_batches(job.validation, job.encoder, self._generator, device), _MOST_BATCHES // 6)
        )

    def unsplit(self) -> Candidate:
        """With the exact savings that the mixture has too, so that the report shows what experts add."""
        network = self._run.network
        return Candidate(name="dense, exact savings", network=network, export=lambda: self._run.export(network))

    def split(self, _: list[Candidate], deadline: Deadline) -> list[Candidate]:
        network, steps = self._checkpoint.load("mixture") or self.converted(deadline), list[str]()
        self._checkpoint.save({"mixture": network})
        started, job = time.monotonic(), self._job
        self._progress("Timing the ways to run the experts")
        samples = sample_inputs(self.dense, self._sample[:1])
        job.backend.choose_dispatch(network, samples, self.served_tokens())
        finishing = 2 * (time.monotonic() - started) + 4 * _SAMPLE_BATCHES * self._run.seconds_per_batch
        if self._options.refine_seconds and self._options.active < 1:
            network, steps = self._refined(network, deadline.earlier(finishing))
        self._progress("Exporting the mixture")
        file = self._exporter.write(network, self._run.new_file())
        steps = [*describe.steps(self.dense, network, retrained=False), *steps]
        mixtures = self._described(network)
        return [
            self.unsplit(),
            Candidate(name="experts", network=network, export=lambda: file, steps=steps, mixtures=mixtures),
        ]

    def served_tokens(self) -> dict[str, int]:
        """What each layer gets in a typical call."""
        feed = typical_feed(self._job)
        with recording({path: layer.expand for path, layer in feed_forward_layers(self.dense).items()}) as calls:
            run_network(self.dense, feed)
        most = int(feed["attention_mask"].sum()) if "attention_mask" in feed else math.inf
        most = self._job.options.batch_size if self._job.task.generates else most  # one new token for each row
        return {path: int(min(len(call.input), most)) for path, call in calls.items()}  # without filler tokens

    def converted(self, deadline: Deadline) -> Network:
        """The mixture before any gradient step."""
        job, options, each = self._job, self._options, self._run.seconds_per_batch
        affordable = _CALIBRATING_SHARE * (1 if options.refine_seconds else 2.5) * deadline.left() / each
        number = int(np.clip(affordable / _CALIBRATING_PASSES, _SAMPLE_BATCHES, _MOST_BATCHES))
        batches = list(islice(new_batches(job.train, job.encoder, self.dense, self._generator), number))
        few = next(iter(self.served_tokens().values())) <= _FEW_TOKENS
        config = SplitConfig(
            options.active, options.router, options.expert_size or (_SIZE_FOR_FEW if few else _SIZE_FOR_MANY)
        )
        network, splits = split_network(self.dense, config, batches, options.seed, self._progress)
        if options.active == 1:
            return network
        held_out = self._held_out[: max(2, number // 6)]
        probed = self._held_out[: int(np.clip(_SENSITIVITY_SHARE * deadline.left() / (each * len(splits)), 1, 4))]
        with mixed_precision(self.dense.device):
            sensitivity = measure_sensitivity(
                self.dense,
                split_into_blocks(self.dense),
                job.task,
                probed,
                splits,
                partial(_alone, network),
                self._progress,
            )
        # The sensitivities rest on few rows, so they are trusted only as far as they help on others.
        shares = {trust: network.copy(sharing=network) for trust in (0.5, 1.0)}
        for trust, trial in shares.items():
            share_out(
                trial,
                options.active,
                splits,
                {path: max(divergence, 0.0) ** trust for path, divergence in sensitivity.items()},
            )
        network = min([network, *shares.values()], key=self._run.validation.divergence)
        make_up_for_skips(network, self.dense, batches, held_out, self._progress)
        return network

    def _refined(self, network: Network, deadline: Deadline) -> tuple[Network, list[str]]:
        job, options, teacher = self._job, self._options, self._teacher
        done = self._checkpoint.fact("refining") or 0.0
        deadline = Deadline.after(min(deadline.left(), options.refine_seconds * (1.001 - done)))
        if deadline.left() < 30 * self._run.seconds_per_batch:
            self._run.notes.append("Nothing was refined: the time left no room for it. Allow more.")
            return network, []
        student = unfrozen(network)
        teacher.attach(student)
        steps = self._run.schedule.steps(
            "refining", deadline, USUAL_STEPS if options.refine is None else math.inf, done
        )
        saving = self._checkpoint.saving("refining", {"mixture": student}, steps, self._progress)
        with closing(
            TeacherLoader(teacher, job.train, job.encoder, options.seed + int(self._checkpoint.spent))
        ) as loader:
            gained = refine(student, loader, error=self._run.validation.divergence, steps=steps, progress=saving)
        if not gained and not done:
            self._run.notes.append("Refining gained nothing on the held-out rows, so the computed mixture is kept.")
            return network, []
        student.drop_readouts()
        return student, [f"The model and its routers were then refined on {loader.count:,} batches, without labels."]

    def _described(self, network: Network) -> list[Mixture]:
        uses, found = measure_use(network, self._held_out[:_SAMPLE_BATCHES]), []
        for layer in feed_forward_layers(network).values():
            assert layer.experts
            routing, use = routing_of(layer), uses[layer.experts]
            cost = router_cost(routing, neurons_of(layer), layer.expand.weight.shape[1], len(layer.project.weight))
            found.append(Mixture(layer.name, routing, use.shares, use.recall, cost))
        return found


def _alone(network: Network, path: str) -> Branch:
    """A layer of the mixture for the dense network, in which no layer before it has experts to follow."""
    layer = copy.deepcopy(feed_forward_layers(network)[path])
    assert layer.experts
    layer.experts.routing, layer.experts.router.offsets = replace(layer.experts.routing, follows=None), None
    return layer
