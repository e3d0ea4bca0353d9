"""A student that isn't cut out of the teacher: the user's own, or a self-attention network."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import nn

from paring.errors import InputError
from paring.ir.capture.calling import Flat
from paring.ir.capture.program import explained
from paring.ir.network import Batch, Network
from paring.ir.seeds import seeded
from paring.options import ATTENTION, DistillOptions
from paring.passes.job import Job
from paring.serve.encoding import TextEncoder
from paring.serve.manifest import Origin
from paring.serve.prompts import PromptEncoder
from paring.sources.attention import AttentionStudent, design_within
from paring.sources.opening import open_student
from paring.sources.source import Source
from paring.tasks import Sequences
from paring.tasks.tensors import Tensors
from paring.train.loader import shuffled_batches

_ROOM_TO_PRUNE = 1.3  # a designed student starts with this many times the weights that it may keep
_NORM_BATCHES = 4
_BYTES_OF_A_WEIGHT = 4


@torch.no_grad()
def student_job(job: Job, options: DistillOptions) -> Job:
    """The job with the student as its source. One that doesn't fit the teacher is refused."""
    assert options.student is not None
    if isinstance(job.task, Sequences):
        raise InputError("--student isn't available for an encoder-decoder model. Cut one out of it with --keep.")
    batches = shuffled_batches(job.train, job.encoder, np.random.default_rng(options.seed), torch.device("cpu"))
    sample = list(islice(batches, _NORM_BATCHES))
    few = {name: values[:2] for name, values in sample[0].items()}
    wanted = Flat(job.source.callable, list(few), job.task.outputs).first(few)
    with seeded(options.seed):
        if options.student == ATTENTION:
            source = _designed(job, options, few, wanted)
        else:
            source = open_student(options.student, job.source, job.task.classes)
    encoder = job.encoder
    if isinstance(encoder, TextEncoder | PromptEncoder):
        _check_text(source, job.source, encoder.inputs.max_length)
    source = replace(source, tokenizer=job.source.tokenizer, image_processor=job.source.image_processor)
    if isinstance(encoder, PromptEncoder):
        if source.task != job.task.name:
            raise InputError(f"The student {source.origin.name} must be a causal language model, as the teacher is.")
        encoder = source.encoder(job.train, encoder.inputs.max_length)
        few = {
            name: torch.tensor(array)
            for name, array in encoder(job.train.take(slice(len(wanted)))).feed(range(len(wanted))).items()
        }
    if isinstance(source.module, Network) and source.module.input_names != list(few):
        raise InputError(f"The student's inputs don't fit the teacher's: {source.module.input_names}, not {list(few)}.")
    student = Flat(source.callable, list(few), job.task.outputs)
    with explained("doesn't fit the teacher's inputs or outputs", "Give one that takes and gives the same.", "student"):
        given = student.first(few)
    compared = slice(-1, None) if isinstance(encoder, PromptEncoder) else slice(1, None)
    if given.shape[compared] != wanted.shape[compared]:
        raise InputError(
            f"The student's outputs don't fit the teacher's: for a row it gives {tuple(given.shape[compared])}, "
            f"and the teacher {tuple(wanted.shape[compared])}."
        )
    _start_norms(student, sample)
    return replace(job, source=source, encoder=encoder)


def _designed(job: Job, options: DistillOptions, batch: Batch, wanted: torch.Tensor) -> Source:
    image, *others = batch.values()
    if others or image.ndim != 4 or wanted.ndim != 2 or isinstance(job.task, Tensors):
        raise InputError(f"--student {ATTENTION} stands in for a model that takes one image, and gives one vector.")
    module = job.source.module
    tensors = module.to_float().parameters() if isinstance(module, Network) else module.parameters()
    limits = [options.parameters, options.size and options.size * 1e6 / _BYTES_OF_A_WEIGHT]
    share = options.kept_share or (math.inf if any(limits) else DistillOptions.USUAL_SHARE)
    weights = min([share * sum(tensor.numel() for tensor in tensors), *filter(None, limits)])
    design = design_within(
        weights * (1.0 if options.sparsity else _ROOM_TO_PRUNE), list(image.shape[1:]), wanted.shape[1]
    )
    origin = Origin("a self-attention student", "attention-student", design=design, sigmoid=job.source.origin.sigmoid)
    return Source(AttentionStudent(design).eval(), origin, config=job.source.config)


def _check_text(student: Source, teacher: Source, length: int) -> None:
    if student.tokenizer is not None and student.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
        raise InputError(
            f"The student's inputs don't fit the teacher's: {student.origin.name} has another vocabulary than "
            f"{teacher.origin.name}. Choose a student with the same tokenizer."
        )
    replace(student, tokenizer=teacher.tokenizer).positions(length)


def _start_norms(student: Flat, sample: list[Batch]) -> None:
    """Batch norms are folded for training, so those that have never seen data first take their statistics from it."""
    kinds = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    norms = [
        module
        for module in student.modules()
        if isinstance(module, kinds) and module.running_var is not None and (module.running_var == 1).all()
    ]
    for norm in norms:
        norm.train().momentum = None
    for batch in sample if norms else ():
        if len(next(iter(batch.values()))) > 1:
            student.first(batch)
    student.eval()
