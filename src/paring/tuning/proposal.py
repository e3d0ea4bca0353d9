"""Choosing what to try next: candidate batches are drawn, and the one most likely to improve is run."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from paring.tuning.space import Array, Setting, Space, keys
from paring.tuning.surrogate import (
    KernelParameters,
    Surrogate,
    chance_below,
    fit_shape,
    log_expected_improvement,
    most_telling,
    one_thread,
    squared_distances,
)

_OPENING_TRIALS = 8
_MOST_KNOWN = 200
_BATCH_SIZE = 96
_WIDE_BATCHES, _LEADERS = 3, 5
_AUDIT_EVERY = 15
_STEEPNESS = 4  # of the fall in merit inside the grain
_TIE_WEIGHT = 2  # so the grain reaches to where a third of neighbours tie
_IMPORTANCE_DRAW = 1000
_THOROUGH_DRAW = 30_000


@dataclass(frozen=True)
class Question:
    """All that a worker needs for a proposal."""

    space: Space
    points: Array  # (finished trials, parameters)
    ranks: Array  # (finished trials,) lower is better; ties share one
    seconds: Array | None  # (finished trials,) if gains count for each second that they take
    pending: Array  # (running trials, parameters)
    shape: KernelParameters | None
    seed: tuple[int, int]  # the study's, and the trial's number


@dataclass(frozen=True)
class Proposal:
    """`chance` is the setting's of beating the best score. It is None before there is a surrogate."""

    setting: Setting
    chance: float | None = None
    skipped: int = 0  # candidate batches
    is_audit: bool = False  # it comes from a batch that would have been skipped


def propose(question: Question) -> tuple[Proposal | None, KernelParameters | None]:
    """The next trial, or None if every setting has been tried; and the surrogate's shape for the next call."""
    with one_thread():
        search = _Search(question)
        if len(question.points) >= _OPENING_TRIALS and np.ptp(question.ranks) > 0:
            return search.by_surrogate()
        return search.farthest(), question.shape


def importances(space: Space, points: Array, ranks: Array) -> dict[str, float]:
    """Each parameter's share of how much the predicted rank moves when it alone is drawn anew, largest first."""
    if len(points) < _OPENING_TRIALS or not space.axes or np.ptp(ranks) == 0:
        return {}
    generator = np.random.default_rng(0)
    first, second = generator.random((2, _IMPORTANCE_DRAW, len(space.axes)))
    with one_thread():
        estimate = _Estimate(Question(space, points, ranks, None, points[:0], None, (0, 0)), generator)
        before = estimate.means(space.settle(first))
        mixed = (space.settle(np.where(alone, second, first)) for alone in np.eye(len(space.axes), dtype=bool))
        moves = np.array([np.square(estimate.means(mixture) - before).mean() for mixture in mixed])
    shares = zip(space.axes, (moves / max(moves.sum(), 1e-300)).tolist(), strict=True)
    return dict(sorted(shares, key=lambda share: -share[1]))


class _Search:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._space = question.space
        self._generator = np.random.default_rng(question.seed)
        self._tried = np.vstack([question.points, question.pending])
        self._taken = set(keys(self._tried))

    def farthest(self) -> Proposal | None:
        """With nothing to go by, the one of a few random settings that is least like those tried."""
        points = self._anywhere(_BATCH_SIZE)
        points = (points if len(points) else self._anywhere(_THOROUGH_DRAW))[:6]
        if not len(points):
            return None
        new, old = (self._space.features(tried)[0] for tried in (points, self._tried))
        return Proposal(self._space.setting(points[squared_distances(new, old).min(1).argmax()]))

    def by_surrogate(self) -> tuple[Proposal | None, KernelParameters]:
        estimate = _Estimate(self._question, self._generator)
        leaders = self._question.points[np.argsort(self._question.ranks, kind="stable")[:_LEADERS]]
        batches = [self._anywhere(_BATCH_SIZE) for _ in range(_WIDE_BATCHES)]
        batches += [self._near(leader[None], 0.2) for leader in leaders]
        batches = [batch for batch in batches if len(batch)]
        if not batches:
            return self.farthest(), estimate.shape
        firsts = np.array([batch[estimate.merits(batch).argmax()] for batch in batches])
        order = np.argsort(-estimate.merits(firsts), kind="stable")
        is_audit = len(order) > 1 and self._question.seed[1] % _AUDIT_EVERY == 0
        chosen = self._generator.choice(order[1:]) if is_audit else order[0]
        best = firsts[[chosen]]
        for reach in () if is_audit else (0.1, 0.03):
            nearby = np.vstack([best, self._near(best, reach)])
            best = nearby[[estimate.merits(nearby).argmax()]]
        chance = float(estimate.probabilities(best)[0])
        return Proposal(self._space.setting(best[0]), chance, len(batches) - 1, is_audit), estimate.shape

    def _anywhere(self, count: int) -> Array:
        return self._untried(self._space.anywhere(count, self._generator))

    def _near(self, centre: Array, reach: float) -> Array:
        return self._untried(self._space.near(centre, reach, _BATCH_SIZE, self._generator))

    def _untried(self, points: Array) -> Array:
        return points[[key not in self._taken for key in keys(points)]]


class _Estimate:
    """The surrogate's view of new settings."""

    def __init__(self, question: Question, generator: np.random.Generator) -> None:
        self._space = question.space
        known = most_telling(question.ranks, _MOST_KNOWN, generator)
        features, groups = self._space.features(question.points[known])
        scores = _normal_scores(question.ranks[known])
        costs = np.zeros(len(known)) if question.seconds is None else np.log(question.seconds[known] + 1e-3)
        targets = np.column_stack([scores, costs - costs.mean()])
        self.shape = fit_shape(features, groups, scores, question.shape)
        self._surrogate = Surrogate(features, groups, targets, self.shape)
        self._grain = _grain(features, scores)
        if len(question.pending):
            # Running trials are taken to end as predicted, which leaves less to learn near them.
            pending = self._space.features(question.pending)[0]
            targets = np.vstack([targets, self._surrogate.predict(pending)[0]])
            features = np.vstack([features, pending])
            self._surrogate = Surrogate(features, groups, targets, self.shape)
        self._tried = features
        self._record = scores.min()
        self._best = self._surrogate.predict(features)[0][:, 0].min()

    def merits(self, points: Array) -> Array:
        """The logarithm of the expected improvement, for each second if that counts."""
        features = self._space.features(points)[0]
        means, variances = self._surrogate.predict(features)
        merits = log_expected_improvement(self._best, means[:, 0], variances) - means[:, 1]
        if self._grain:
            merits += _STEEPNESS * np.log((squared_distances(features, self._tried).min(1) / self._grain).clip(1e-9, 1))
        return merits

    def means(self, points: Array) -> Array:
        return self._surrogate.predict(self._space.features(points)[0])[0][:, 0]

    def probabilities(self, points: Array) -> Array:
        means, variances = self._surrogate.predict(self._space.features(points)[0])
        return chance_below(self._record, means[:, 0], variances + self.shape.noise)


def _grain(features: Array, scores: Array) -> float:
    """The squared distance within which a good trial's neighbour usually gave exactly the same score; or 0.

    Many objectives are flat up close, and a trial so near to an earlier one would only repeat it.
    """
    squares = squared_distances(features, features) + np.diag(np.full(len(features), np.inf))
    good = np.flatnonzero(scores <= np.median(scores))
    nearest, ties = squares[good].min(1), scores[squares[good].argmin(1)] == scores[good]
    order = nearest.argsort()
    lead = np.where(ties[order], _TIE_WEIGHT, -1).cumsum()
    return float(nearest[order[lead.argmax()]]) if lead.max() > 0 else 0.0


def _normal_scores(ranks: Array) -> Array:
    """Only the order of the scores counts, so neither their scale nor an outlier can mislead."""
    ordered = np.sort(ranks)
    shares = (ordered.searchsorted(ranks, "left") + ordered.searchsorted(ranks, "right")) / (2 * len(ranks))
    scores = np.array(list(map(NormalDist().inv_cdf, shares.tolist())))
    return (scores - scores.mean()) / max(scores.std(), 1e-9)
