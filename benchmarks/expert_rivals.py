"""A mixture beside the dense model, plain pruning to the same compute, and MoEfication's mean-weight router."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from distillation_parts import plain_run
from tables import EmbeddingTable

import paring
from paring.backends.onnx.dispatch import branches_model, feeds_of
from paring.backends.onnx.profile import session_of
from paring.ir.counting import count_weights
from paring.ir.experts import Experts, highest
from paring.ir.feed_forward import feed_forward_layers
from paring.ir.network import Network, to_batch
from paring.moe import routers
from paring.moe.as_asked import Splitter
from paring.moe.samples import sample_inputs
from paring.options import DistillOptions, ExpertOptions
from paring.passes.job import prepare
from paring.passes.original import export_original
from paring.pipeline.run import answered
from paring.pruning.as_asked import Distiller
from paring.serve.encoders import Runner, run_rows
from paring.serve.session import Session
from paring.serve.timing import serving_feeds, time_in_turns
from paring.train.devices import run_network, working
from paring.train.schedule import Deadline

TIMING_SECONDS = 8


@contextmanager
def mean_weight_router() -> Iterator[None]:
    """An expert's score is the input times the mean of its neurons' weights. All else is Paring's."""

    def fill(router: Any, weight: torch.Tensor, *others: Any) -> None:
        routers.fill(router, weight, *others)
        router.rows = weight[:: router.neurons.reads]

    def route(experts: Any, inputs: torch.Tensor, _: Any) -> tuple[torch.Tensor, ...]:
        scores = inputs @ experts.router.rows.unflatten(0, (experts.routing.experts, -1)).mean(1).T
        return experts.router.summarise(inputs), highest(scores.float(), experts.routing.active), scores.argmax(1)

    with patch("paring.moe.split.fill", fill), patch.object(Experts, "route", route):
        yield


class Comparison:
    def __init__(self, model: str, data: Path, judged: Path, options: dict[str, Any], most_rows: int) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._folder, self._options = Path(self._scratch.name), ExpertOptions(**options)
        job = prepare(model, data, judged, self._options)
        job = replace(job, test=job.test.take(slice(most_rows)))
        self._original = export_original(
            job.backend, job.source, job.task, job.encoder, job.train, self._folder / "original"
        )
        self._job = answered(job, self._original.file, 20)
        self._run = plain_run(self._job, self._original, self._folder)
        self._splitter = Splitter(self._run, self._options)

    def table(self, outputs: dict[str, Path], seconds: float) -> EmbeddingTable:
        job, threads = self._job, self._options.threads
        names = {router: f"Experts, {router} router" for router in outputs}
        mixtures = {names[router]: paring.load_torch(folder) for router, folder in outputs.items()}
        files = {"Dense": self._splitter.unsplit().file} | {names[it]: outputs[it] / "model.onnx" for it in outputs}
        with working(threads):
            files["Pruned to the same compute"] = self._pruned(next(iter(mixtures.values())), seconds)
        sessions = {name: Session(file, threads, takes_turns=True) for name, file in files.items()}
        lines = {name: self._quality(session) for name, session in sessions.items()}
        for size in dict.fromkeys([1, self._options.batch_size]):
            speeds = time_in_turns(sessions, serving_feeds(job.encoder, job.test, size), TIMING_SECONDS, turn=2)
            for name, speed in speeds.items():
                lines[name][f"Whole, batch {size}"] = speeds["Dense"].mean_ms / speed.mean_ms
        del sessions
        for name, gain in self._layer_gains({"Dense": self._splitter.dense} | mixtures).items():
            lines[name][f"Feed-forward layers, batch {self._options.batch_size}"] = gain
        for router, folder in outputs.items():
            layers = paring.load(folder).manifest.report["mixtures"]
            lines[names[router]]["Recall, %"] = 100 * float(np.mean([it["recall"] for it in layers]))
            lines[names[router]]["Router's cost, %"] = 100 * max(it["router_cost"] for it in layers)
        with working(threads), mean_weight_router():
            network = self._splitter.converted(Deadline.after(self._options.seconds * 0.7))
            return lines | {"Mean-weight router, not refined": self._quality(partial(run_network, network))}

    def _quality(self, model: Runner) -> dict[str, float]:
        job = self._job
        outputs = run_rows(job.task.digesting(model), job.encoder, job.test)
        score = job.metric.scorer(outputs, outputs if job.labels is None else job.labels)(np.arange(len(outputs)))
        return {job.metric.name.capitalize(): job.metric.shown(score)}

    def _pruned(self, mixture: Network, seconds: float) -> Path:
        """To as many weights as a token uses in the mixture. It trains only if the mixture was refined, and as long."""
        used = count_weights(mixture, tables=False)
        for layer in feed_forward_layers(mixture).values():
            routing = layer.experts.routing
            share = 1 - routing.neurons_on / (routing.routed + routing.shared)
            used -= share * (layer.expand.weight.numel() + layer.project.weight.numel())
        threads, trains = self._options.threads, bool(self._options.refine_seconds)
        keep = used / count_weights(self._original.network, tables=False)
        options = DistillOptions(keep=keep, time=seconds, alpha=0, threads=threads, serve_threads=threads)
        distiller = Distiller(replace(self._run, job=replace(self._job, options=options)), None, options)
        return distiller.distill([], Deadline.after(0.8 * seconds * trains))[0].file

    def _layer_gains(self, networks: dict[str, Network]) -> dict[str, float]:
        """For a generator, of the layers that run for each new token."""
        job, dense, counts = self._job, self._splitter.dense, self._splitter.served_tokens()
        paths = [path for path, count in counts.items() if not job.task.generates or count == self._options.batch_size]
        rows = job.encoder(job.test.take(slice(32)))
        samples = sample_inputs(dense, [to_batch(rows.feed(next(rows.by_length(1024))))])
        runs = {
            name: session_of(
                branches_model([feed_forward_layers(network)[path] for path in paths]),
                self._options.threads,
            ).all_outputs
            for name, network in networks.items()
        }
        feeds = feeds_of([samples[path] for path in paths], [counts[path] for path in paths])
        speeds = time_in_turns(runs, feeds, TIMING_SECONDS, turn=2)
        return {name: speeds["Dense"].mean_ms / speed.mean_ms for name, speed in speeds.items()}
