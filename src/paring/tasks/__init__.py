"""What a model's outputs mean: how they are read, judged and imitated. One file for each task."""

from paring.errors import InputError
from paring.tasks.answers import Answers
from paring.tasks.classification import Classification
from paring.tasks.embedding import Embedding
from paring.tasks.generation import Generation
from paring.tasks.image_embedding import ImageEmbedding
from paring.tasks.multi_regression import MultiRegression
from paring.tasks.multilabel import MultiLabel
from paring.tasks.regression import Regression
from paring.tasks.scoring import Scoring
from paring.tasks.sequences import Sequences
from paring.tasks.task import Task
from paring.tasks.tensors import Tensors
from paring.tasks.tokens import Tokens

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        Classification,
        MultiLabel,
        Scoring,
        Regression,
        MultiRegression,
        Embedding,
        ImageEmbedding,
        Tokens,
        Answers,
        Generation,
        Sequences,
        Tensors,
    )
}
# By their kinds, with the task of each.
HEADS = {head.kind: (head, task) for task in TASKS.values() for head in task.heads}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise InputError(f"--task must be one of {', '.join(TASKS)}; got {name!r}.")
    return TASKS[name]
