"""How often the whole choice along a path of candidates is wrong, and how far it gets, by simulation."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from tables import DOCS, table, write_section

from paring.evaluation.sequence import check_in_order
from paring.evaluation.verdict import Judge
from paring.tasks import Classification

TASK = Classification(("negative", "positive"))
ORIGINAL_ERROR = 0.09
CANDIDATES = 30
JUST_OVER = 1.01  # floors


@dataclass(frozen=True)
class Case:
    metric: str
    rows: int
    floor: float  # in points
    changed: float  # the share of the answers that differ from the original's, where the true loss meets the floor
    draws: int = 1000


CASES = [
    Case("accuracy", 200, 1.0, 0.02),
    Case("accuracy", 872, 1.0, 0.01),
    Case("accuracy", 872, 1.0, 0.02),
    Case("accuracy", 872, 1.0, 0.05),
    Case("accuracy", 5000, 1.0, 0.05),
    Case("agreement", 872, 3.0, 0.03),
    Case("macro-f1", 872, 1.0, 0.03, draws=300),
]


def choose(case: Case, path: np.ndarray, generator: np.random.Generator) -> tuple[float, str]:
    """Draws test rows, and gives the true loss in floors and the verdict of the last candidate that holds.

    `path` has each candidate's true loss. As in a cascade with nested thresholds, each changes all the answers
    that the one before it does, and a few more.
    """
    labels = generator.integers(2, size=case.rows)
    wrong = generator.random(case.rows) < ORIGINAL_ERROR
    original = labels ^ wrong
    if case.metric == "agreement":
        rates = np.full(case.rows, case.changed)
    else:
        gained, lost = (case.changed - case.floor / 100) / 2, (case.changed + case.floor / 100) / 2
        rates = np.where(wrong, gained / ORIGINAL_ERROR, lost / (1 - ORIGINAL_ERROR))
    changes_at = generator.random(case.rows) / np.maximum(rates, 1e-12)
    metric = TASK.choose_metric(case.metric, labelled=True)
    judge = Judge(TASK, metric, case.floor, np.eye(2)[original], None if case.metric == "agreement" else labels)
    held, _ = check_in_order(path, lambda loss: judge(np.eye(2)[original ^ (changes_at < loss)]))
    return (path[len(held) - 1], held[-1].verdict) if held else (0.0, "original")


def measure(case: Case) -> list[str]:
    generator = np.random.default_rng(0)
    # The worst path for the promise has candidates just over the floor, and this one ends in ten of them.
    path = np.append(np.linspace(0, 1, CANDIDATES - 9)[1:] * 0.99, np.linspace(JUST_OVER, 1.1, 10))
    choices = [choose(case, path, generator) for _ in range(case.draws)]
    wrong = Counter(verdict for loss, verdict in choices if loss > 1)
    losses = np.array([loss for loss, _ in choices])
    shares = [wrong["proven"] / case.draws, wrong.total() / case.draws, np.mean(losses > 0.24), np.mean(losses > 0.49)]
    conditions = [case.metric, f"{case.rows:,}", f"{case.floor:g}", f"{100 * case.changed:g}"]
    return [*conditions, *(f"{100 * share:.1f}" for share in shares), f"{np.median(losses):.2f}"]


def main() -> None:
    columns = [
        "Metric",
        "Rows",
        "Floor",
        "Answers changed at the floor, %",
        "Wrongly proven, %",
        "Wrongly proven or likely, %",
        "Gets to 0.25 floors, %",
        "Gets to 0.5 floors, %",
        "Median true loss, floors",
    ]
    write_section(DOCS / "benchmarks.md", "verdicts", table(columns, list(map(measure, CASES))))


if __name__ == "__main__":
    main()
