"""Unlabelled rows that are given to a step of a scikit-learn `Pipeline`."""

import traceback
from typing import Any

from sklearn.pipeline import Pipeline

from paring.errors import InputError


def refuse_skipped_steps(estimator: Any) -> None:
    """A `Pipeline` hands `X_unlabeled` past its earlier steps untransformed, unless `transform_input` names it.

    Nothing in the arguments shows that, so the pipelines that are fitting the estimator are looked up on the stack.
    """
    step = estimator
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") != Pipeline.__module__:
            continue
        pipeline = frame.f_locals.get("self")
        if not isinstance(pipeline, Pipeline):
            continue
        steps = [part for _, part in pipeline.steps if part not in (None, "passthrough")]
        if any(part is step for part in steps[1:]) and not pipeline.transform_input:
            raise InputError(
                "X_unlabeled would skip the Pipeline's earlier steps. Put the unlabelled rows in X with None as their "
                "y, or turn on metadata routing and give the Pipeline transform_input=['X_unlabeled']."
            )
        step = pipeline
