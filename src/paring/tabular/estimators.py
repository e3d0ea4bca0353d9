"""SCARF as scikit-learn estimators."""

import numbers
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
    is_classifier,
)
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from paring.data.header import FileOptions
from paring.data.tables import Table, is_polars
from paring.errors import InputError
from paring.report.tables import TableReport
from paring.tabular.fitting import Fitted, fit
from paring.tabular.folder import read_encoder, write_folder
from paring.tabular.pipelines import refuse_skipped_steps
from paring.tabular.problem import Reading, read_problem
from paring.tabular.settings import Settings
from paring.tabular.targets import Targets
from paring.tabular.unlabelled import minus_one_is_unlabelled, minus_ones
from paring.train.devices import working

Array = NDArray[Any]

_MINUS_ONE = ("auto", "label", "unlabeled")


@dataclass(kw_only=True, repr=False, eq=False)
class _Scarf(BaseEstimator):  # type: ignore[misc]
    """A setting of None is the preset's; `paring.tabular.settings.Settings` describes each.

    `group` is the column whose equal values mark rows that belong together. None looks for one, and False doesn't.
    `fit` takes `groups` instead: a value for each row.
    """

    preset: str = "default"
    corruption_rate: float | None = None
    replacement: str | None = None
    threshold: int | None = None
    temperature: float | None = None
    width: int | None = None
    depth: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    pretrain_steps: int | None = None
    categorical: Any = None
    group: str | int | bool | None = None
    encoding: str | None = None
    no_header: bool = False
    random_state: Any = None

    @property
    def report_(self) -> TableReport:
        """What was done with each column, and the scores by cross-validation."""
        return self.fitted_.report

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write an output folder. An earlier output there is replaced; anything else is refused."""
        check_is_fitted(self)
        write_folder(self.fitted_, Path(folder))
        return Path(folder)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fit(self, X: Any, targets: Targets | None, unlabelled: Any, groups: Any, encoder: Fitted | None) -> Self:
        settings, table = Settings.of(self.get_params(deep=False)), self._table(X, "X")
        extra = None if unlabelled is None or _is_empty(unlabelled) else self._table(unlabelled, "X_unlabeled")
        if extra:
            refuse_skipped_steps(self)
        state = self.random_state
        seed = int(state) if isinstance(state, numbers.Integral) else int(check_random_state(state).randint(2**31))
        categorical = () if self.categorical is None else self.categorical
        inputs = encoder.inputs if encoder else None
        reading = Reading(categorical, by_rank=settings.by_rank, inputs=inputs, group=self.group, groups=groups)
        with working(None):
            self.fitted_ = fit(read_problem(table, targets, extra, reading, seed), settings, encoder, seed)
        self._describe_columns(next(table.chunks()).columns.tolist(), table.named)
        return self

    def _describe_columns(self, names: list[str], named: bool) -> None:
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if named:
            self.feature_names_in_ = np.array(names, object)

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        table = self._table(X, "X")
        if not table.named and (count := table.content.shape[1]) != self.n_features_in_:
            raise InputError(
                f"X has {count} features, but {type(self).__name__} is expecting {self.n_features_in_} features "
                "as input."
            )
        return np.concatenate(list(map(self.fitted_.model.outputs, self.fitted_.inputs.features(table))))

    def _table(self, X: Any, name: str) -> Table:
        if not (isinstance(X, pd.DataFrame | os.PathLike | str) or is_polars(X)):
            X = np.asarray(X, object) if isinstance(X, list) else X  # or numbers beside text would become text
            X = check_array(X, dtype=None, ensure_all_finite=False, input_name=name, estimator=self)
        return Table.of(X, name, FileOptions(self.encoding, self.no_header))


class ScarfEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Scarf):  # type: ignore[misc]
    """Pretrains on rows without labels, and turns rows into vectors."""

    def fit(self, X: Any, y: Any = None, X_unlabeled: Any = None, groups: Any = None) -> Self:
        return self._fit(X, None, X_unlabeled, groups, None)

    def transform(self, X: Any) -> Array:
        return self._outputs(X)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """The encoder that `save` or `paring table pretrain` wrote."""
        fitted = read_encoder(Path(folder))
        encoder = cls(**{name: value for name, value in fitted.report.settings.items() if name in cls().get_params()})
        encoder.fitted_ = fitted
        encoder._describe_columns(fitted.inputs.order, fitted.inputs.named)
        return encoder

    @property
    def _n_features_out(self) -> int:
        return self.fitted_.model.network.shape.encoder[-1]


@dataclass(kw_only=True, repr=False, eq=False)
class _Supervised(_Scarf):
    """`encoder` is a fitted `ScarfEncoder` or its folder, to start from instead of pretraining. It isn't changed.

    `compare` also cross-validates the network from scratch, for `report_`. It has no effect on the model.
    `minus_one` says whether a target of -1 is a "label" or marks a row as "unlabeled"; "auto" tells from the targets.
    """

    encoder: ScarfEncoder | str | os.PathLike[str] | None = None
    blend: bool | None = None
    compare: bool | None = None
    minus_one: str = "auto"

    def __sklearn_clone__(self) -> Self:
        """A clone keeps the pretrained encoder, which cloning would otherwise untrain."""
        clone = super().__sklearn_clone__()
        clone.encoder = self.encoder
        return clone

    def fit(self, X: Any, y: Any, X_unlabeled: Any = None, groups: Any = None) -> Self:
        """Rows whose `y` is missing are unlabelled, as are those of `X_unlabeled`."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        name = getattr(y, "name", None)
        values = _target_values(y)
        self.unlabeled_minus_one_ = self._reads_minus_one_as_unlabelled(values)
        present, given = self._labelled(values)
        targets = self._targets(given, present, name if isinstance(name, str) and name else None)
        if self.unlabeled_minus_one_:
            targets = replace(targets, notes=["Rows whose target is -1 count as unlabelled."])
        return self._fit(X, targets, X_unlabeled, groups, self._encoder())

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy or R squared, on the rows that have a label."""
        predictions = self.predict(X)
        check_consistent_length(predictions, y, sample_weight)
        present, given = self._labelled(_target_values(y))
        if not present.any():
            raise InputError("Scoring needs labelled rows, and these have none. Shuffle the rows before splitting.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[present]
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(given, predictions[present], sample_weight=weights))

    def _reads_minus_one_as_unlabelled(self, values: Array) -> bool:
        if self.minus_one not in _MINUS_ONE:
            raise InputError(f"minus_one must be one of {', '.join(_MINUS_ONE)}; got {self.minus_one!r}.")
        if self.minus_one != "auto":
            return bool(self.minus_one == "unlabeled")
        fix = "Give minus_one='unlabeled' or minus_one='label'."
        return minus_one_is_unlabelled(values, classes=is_classifier(self), fix=fix)

    def _labelled(self, values: Array) -> tuple[NDArray[np.bool_], Array]:
        """Which rows have a label, and those labels."""
        present = ~pd.isna(values)
        if self.unlabeled_minus_one_:
            present &= ~minus_ones(values)
        given = values[present]
        return present, pd.Series(given).infer_objects().to_numpy() if given.dtype == object else given

    def _targets(self, given: Array, present: NDArray[np.bool_], name: str | None) -> Targets:
        raise NotImplementedError

    def _encoder(self) -> Fitted | None:
        if isinstance(self.encoder, ScarfEncoder):
            check_is_fitted(self.encoder)
            return self.encoder.fitted_
        return None if self.encoder is None else read_encoder(Path(self.encoder))


class ScarfClassifier(ClassifierMixin, _Supervised):  # type: ignore[misc]
    """Pretrains on all rows, fine-tunes on the labelled ones, and blends the network with other models."""

    score = _Supervised.score

    def predict(self, X: Any) -> Array:
        numbers = self._outputs(X).argmax(1)
        return self.classes_[numbers]

    def predict_proba(self, X: Any) -> Array:
        """(rows, classes), calibrated by cross-validation."""
        return softmax(self._outputs(X), 1)

    def _targets(self, given: Array, present: NDArray[np.bool_], name: str | None) -> Targets:
        if len(given):
            check_classification_targets(given)
        self.classes_, numbers = np.unique(given, return_inverse=True)
        names = self.classes_.astype(int) if given.dtype.kind == "f" else self.classes_  # a gap makes floats of them
        return Targets(present, numbers, tuple(map(str, names)), name)


class ScarfRegressor(RegressorMixin, _Supervised):  # type: ignore[misc]
    """As `ScarfClassifier`, for a number."""

    score = _Supervised.score

    def predict(self, X: Any) -> Array:
        return self._outputs(X).ravel()

    def _targets(self, given: Array, present: NDArray[np.bool_], name: str | None) -> Targets:
        try:
            values = given.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"A regressor's targets must be numbers: {error}. Or use ScarfClassifier.") from error
        return Targets(present, values, (), name)


def _target_values(y: Any) -> Array:
    mixed = isinstance(y, list | tuple) or isinstance(getattr(y, "dtype", None), pd.api.extensions.ExtensionDtype)
    return column_or_1d(np.asarray(y, object if mixed else None), warn=True)


def _is_empty(rows: Any) -> bool:
    return not isinstance(rows, str) and hasattr(rows, "__len__") and getattr(rows, "shape", [len(rows)])[0] == 0
