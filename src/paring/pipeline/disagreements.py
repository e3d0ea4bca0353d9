"""The checked rows on which a candidate's answers are farthest from the original's."""

import numpy as np

from paring.data.rows import IMAGE_KEY, Rows
from paring.report.measurements import Disagreement
from paring.tasks.task import Array, Task, all_finite

_MOST_ROWS, _MOST_CHARACTERS = 12, 200


def disagreements(task: Task, rows: Rows, outputs: Array, original: Array) -> list[Disagreement]:
    if not all_finite(outputs):
        return []
    gaps = task.gaps(outputs, original)
    chosen = np.argsort(-gaps, kind="stable")[: min(_MOST_ROWS, np.count_nonzero(gaps > 0))]
    if not len(chosen):
        return []
    some = rows.take(chosen)
    if rows.is_images:
        names = [picture.name for picture in some.inputs[IMAGE_KEY]]
    elif rows.is_text:
        names = [" | ".join(texts) for texts in zip(*some.inputs.values(), strict=True)]
    else:
        names = [np.array2string(row.ravel(), precision=3, threshold=8) for row in next(iter(some.inputs.values()))]
    columns = names, task.in_words(original[chosen]), task.in_words(outputs[chosen])
    return [Disagreement(*(text[:_MOST_CHARACTERS] for text in texts)) for texts in zip(*columns, strict=True)]
