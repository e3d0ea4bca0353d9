"""What a tuning run found, and why it ended."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from optuna import Study
from optuna.trial import FrozenTrial

from paring.errors import InputError
from paring.tuning.history import Results, errors_of, metrics_of
from paring.tuning.rule import Decision

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Tuning:
    study: Study
    results: Results = field(repr=False)

    @property
    def found(self) -> bool:
        """Whether any trial kept to the limits."""
        return self.results.best is not None

    @property
    def best_trial(self) -> FrozenTrial:
        if self.results.best is None:
            raise InputError("No trial gave a score within the limits. Loosen them, or allow more trials.")
        return self.results.best

    @property
    def best_params(self) -> dict[str, Any]:
        return dict(self.best_trial.params)

    @property
    def best_value(self) -> float:
        return self.best_trial.values[0]

    @property
    def best_metrics(self) -> dict[str, float]:
        return dict(metrics_of(self.best_trial))

    @property
    def errors(self) -> list[str]:
        """Why each failed trial did."""
        return errors_of(self.results.trials)

    @property
    def decisions(self) -> list[Decision]:
        return self.results.monitor.decisions

    @property
    def reason(self) -> str:
        """Why it stopped."""
        return self.decisions[-1].reason if self.results.monitor.says_stop else "It was interrupted."

    @property
    def trials_saved(self) -> int:
        return max(0, self.results.monitor.max_trials - len(self.results.trials))

    def to_dict(self) -> dict[str, Any]:
        return {
            "best_value": self.best_value if self.found else None,
            "best_params": self.best_params if self.found else None,
            "best_trial": self.best_trial.number if self.found else None,
            "trials": len(self.results.trials),
            "trials_saved": self.trials_saved,
            "reason": self.reason,
            "decisions": [asdict(decision) | {"stop": decision.stop} for decision in self.decisions],
        }

    def save_report(self, path: str | os.PathLike[str]) -> None:
        from paring.tuning.page import render_study  # matplotlib takes a moment to import

        Path(path).write_text(render_study(self.results, self.reason, self.trials_saved), encoding="utf-8")
