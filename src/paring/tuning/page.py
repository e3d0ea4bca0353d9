"""A study as one self-contained HTML page."""

from collections import Counter
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes

from paring.report.pictures import BLUE, GREEN, INK, picture
from paring.report.templates import render
from paring.tuning.forecast import HORIZON, came_true
from paring.tuning.goal import SECONDS
from paring.tuning.history import Results, errors_of, metrics_of, proposal_of
from paring.tuning.proposal import importances
from paring.tuning.rule import Monitor


def render_study(results: Results, reason: str, saved: int) -> str:
    monitor, trials = results.monitor, results.trials
    seconds = [metrics_of(trial)[SECONDS] for trial in trials if SECONDS in metrics_of(trial)]
    runs = [list(run) for _, run in groupby(monitor.decisions, lambda decision: decision.cause)]
    return render(
        "study.html",
        goal=results.goal,
        best=results.best,
        metrics=metrics_of(results.best) if results.best else {},
        reason=reason,
        trials=len(trials),
        budget=monitor.max_trials,
        saved=saved,
        saved_seconds=saved * float(np.mean(seconds or [0])),
        progress=picture(lambda axes: _draw_progress(axes, results), "Trials") if results.best else None,
        forecasts=picture(lambda axes: _draw_forecasts(axes, monitor), "Trials") if any(monitor.forecasts) else None,
        evidence=monitor.evidence() if trials else None,
        tested=len(came_true(monitor.scores, monitor.forecasts)),
        horizon=HORIZON,
        skipped=sum(proposal_of(trial).get("skipped", 0) for trial in trials),
        proposals=_proposal_lines(results),
        importances=importances(results.space, results.points, results.ranks()),
        errors=Counter(errors_of(trials)).most_common(5),
        decisions=[(run[0].evidence.trials, run[-1].evidence.trials, run[-1]) for run in runs],
    )


def _proposal_lines(results: Results) -> list[list[str]]:
    """For chosen batches and for audits: the trials, and the new bests that were foreseen and that came."""
    scores = results.monitor.scores
    improved = scores < np.minimum.accumulate(np.append(np.inf, scores))[:-1]
    proposals = [proposal_of(trial) for trial in results.trials]
    lines = []
    for name, is_audit in (("The most promising batch", False), ("A skipped batch, as an audit", True)):
        some = [
            at
            for at, proposal in enumerate(proposals)
            if proposal.get("chance") is not None and proposal["is_audit"] == is_audit
        ]
        foreseen = sum(proposals[at]["chance"] for at in some)
        lines += [[name, str(len(some)), f"{foreseen:.1f}", str(improved[some].sum())]] if some else []
    return lines


def _draw_progress(axes: Axes, results: Results) -> None:
    scores = results.monitor.scores
    counts, bests, shown = np.arange(1, len(scores) + 1), np.minimum.accumulate(scores), results.goal.loss
    axes.plot(counts, list(map(shown, scores)), ".", color=INK, alpha=0.6, label="Each trial")
    axes.step(counts, list(map(shown, bests)), color=BLUE, where="post", label="Best so far")
    best, typical = bests[-1], np.quantile(scores[np.isfinite(scores)], 0.85)
    if typical > best:  # the worst trials would squash the rest
        axes.set_ylim(*sorted([shown(best - (typical - best) / 20), shown(typical)]))
    axes.set_ylabel(results.goal.metric)
    axes.locator_params("x", integer=True)


def _draw_forecasts(axes: Axes, monitor: Monitor) -> None:
    made = np.array([(at + 1, forecast.gain) for at, forecast in enumerate(monitor.forecasts) if forecast])
    actual = np.array([(at, gain) for at, _, gain in came_true(monitor.scores, monitor.forecasts)]).reshape(-1, 2)
    needed = 100 * monitor.min_gain * HORIZON / monitor.max_trials
    axes.plot(made[:, 0], 100 * made[:, 1], color=BLUE, label="Forecast")
    axes.plot(actual[:, 0], 100 * actual[:, 1], ".", color=GREEN, label="What came")
    axes.axhline(needed, color=INK, linestyle=":", label="Needed to go on")
    axes.set_yscale("symlog", linthresh=0.1)
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set_ylim(bottom=-0.01)
    axes.locator_params("x", integer=True)
    axes.set_ylabel(f"Gain in the next {HORIZON} trials")
