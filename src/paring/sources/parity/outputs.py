"""Parity of a model that gives outputs for each row: a classifier, scorer, embedder, tagger or the user's module."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers

from paring.data.rows import IMAGE_KEY, Rows, text_rows
from paring.ir.capture.calling import Flat
from paring.ir.capture.program import explained
from paring.ir.network import Batch, Network, to_batch
from paring.serve.encoders import run_rows
from paring.serve.encoding import POOLING_MASK, Encoder, TextEncoder
from paring.serve.images import PIXELS
from paring.serve.session import Feed
from paring.sources.parity.probes import awkward_text, checked_length, gap, long_text, mismatch, short_texts
from paring.sources.source import Source
from paring.tasks import Classification, Embedding, MultiLabel, Scoring
from paring.tasks.task import Array, Task, objects

_REAL_ROWS = 3
_MOST_PROMPTS = 4
_PAST_THE_CUT = 16  # tokens of the long text, so that it is cut
_LIBRARY_FAILS = ("fails in its own library", "Check that it works there.")
# From rows to each one's outputs, when it is run alone.
Reference = Callable[[Rows, Encoder], list[Array]]


def check_outputs(source: Source, task: Task, encoder: Encoder, network: Network, rows: Rows) -> None:
    library, reference = _reference(source, task, encoder)
    final = task.predict if library == "CrossEncoder" and isinstance(task, Scoring) else np.asarray
    short = short_texts(rows) if isinstance(encoder, TextEncoder) else rows.take(slice(_REAL_ROWS))
    with explained(*_LIBRARY_FAILS):
        wanted = reference(short, encoder)
    scale = max(float(np.abs(outputs).max()) for outputs in wanted)

    def compare(some: Rows, wanted: list[Array], encoder: Encoder, tokens: int | None = None) -> None:
        try:
            given = run_rows(partial(_each_rows_outputs, network, task), encoder, some)
        except (RuntimeError, AssertionError) as error:
            raise mismatch(source, library, "the captured graph doesn't take it", tokens) from error
        for own, theirs in zip(given, wanted, strict=True):
            size = max(scale, float(np.abs(theirs).max()))
            if difference := gap(final(own).ravel(), theirs.ravel(), size):
                raise mismatch(source, library, difference, tokens)

    compare(short, wanted, encoder)
    if library == "transformers":
        _check_answers(source, task, wanted)
    if not isinstance(encoder, TextEncoder):
        return
    if library == "transformers":
        _check_tokens(source, encoder)
    for name in [name for name, prompt in encoder.inputs.prompts.items() if prompt.text][:_MOST_PROMPTS]:
        prompted, row = encoder.with_prompt(name), short.take(slice(1))
        compare(row, reference(row, prompted), prompted)
    long = _long_row(source, encoder, rows, short)
    long_outputs = None
    with suppress(Exception):  # where no file gives the model's length, it may be less than Paring's default
        long_outputs = reference(long, encoder)
    if long_outputs and np.isfinite(long_outputs[0]).all():
        compare(long, long_outputs, encoder, int(encoder(long).lengths[0]))


def _long_row(source: Source, encoder: TextEncoder, rows: Rows, short: Rows) -> Rows:
    text = long_text(rows, encoder.tokenizer, checked_length(source, encoder.inputs.max_length) + _PAST_THE_CUT)
    firsts = list(short.take(slice(1)).inputs.values())[:-1]
    return text_rows(*firsts, [text])


def _each_rows_outputs(network: Network, task: Task, feed: Feed) -> Array:
    """Without those for padding."""
    outputs = network(**to_batch(feed)).numpy()
    if not task.reads_offsets:
        return objects(outputs)
    pieces = task.outputs.apart(outputs) if task.outputs else [outputs]
    masks = enumerate(feed["attention_mask"] != 0)
    return objects(np.concatenate([piece[row][real] for piece in pieces]) for row, real in masks)


def _reference(source: Source, task: Task, encoder: Encoder) -> tuple[str, Reference]:
    """Its name, and how it answers."""
    if source.sentence_folder and isinstance(encoder, TextEncoder):
        if isinstance(task, Embedding) and not encoder.inputs.pairs:
            return "sentence-transformers", _sentence_reference(source, "SentenceTransformer", task)
        if source.origin.kind == "classifier" and encoder.inputs.pairs:
            return "CrossEncoder", _sentence_reference(source, "CrossEncoder", task)
    is_transformers = isinstance(source.reference, transformers.PreTrainedModel)
    return "transformers" if is_transformers else "its forward", partial(_module_outputs, source, task)


def _module_outputs(source: Source, task: Task, rows: Rows, encoder: Encoder) -> list[Array]:
    assert source.reference is not None
    batches = [_library_inputs(source, encoder, rows.take(slice(row, row + 1))) for row in range(len(rows))]
    return [Flat(source.reference, list(batch), task.outputs).first(batch)[0].numpy() for batch in batches]


def _library_inputs(source: Source, encoder: Encoder, row: Rows) -> Batch:
    """As transformers' tokenizer or image processor makes them. Arrays need neither."""
    own = to_batch(encoder(row).feed([0]))
    if row.is_images and source.image_processor is not None:
        return {PIXELS: source.image_processor(row.inputs[IMAGE_KEY][0].open(), return_tensors="pt")[PIXELS]}
    if not isinstance(encoder, TextEncoder) or source.tokenizer is None:
        return own
    first, *second = (column[0] for column in row.inputs.values())
    limit = encoder.inputs.max_length
    inputs = source.tokenizer([encoder.prompt.text + first], second or None, truncation=True, max_length=limit)
    batch = {name: torch.tensor(values) for name, values in inputs.items()}
    if isinstance(source.reference, transformers.PreTrainedModel):
        return batch
    return {name: own[name] if name == POOLING_MASK else batch[name] for name in own}


def _sentence_reference(source: Source, class_name: str, task: Task) -> Reference:
    import sentence_transformers

    # The folder's own settings could name an attention kernel on the hub.
    loading = {"dtype": torch.float32, "weights_only": True}
    loading["attn_implementation"] = source.config._attn_implementation
    with explained("can't be opened by sentence-transformers", "Check that it works there."):
        model = getattr(sentence_transformers, class_name)(
            str(source.sentence_folder), device="cpu", local_files_only=True, model_kwargs=loading
        )

    def outputs(rows: Rows, encoder: Encoder) -> list[Array]:
        assert isinstance(encoder, TextEncoder)
        length = encoder.inputs.max_length
        # By default it allows as many tokens as the model has positions, even where the first of those are reserved.
        model.max_seq_length = min(length, model.max_seq_length) if length == source.default_length else length
        chosen = None if encoder.inputs.prompt == source.sentence.default_prompt else encoder.inputs.prompt
        settings: dict[str, Any] = {"batch_size": 1, "show_progress_bar": False, "prompt_name": chosen}
        columns = [column.tolist() for column in rows.inputs.values()]
        if class_name == "SentenceTransformer":
            return list(model.encode(columns[0], **settings))
        if not _has_its_own_activation(source, task):
            settings["activation_fn"] = torch.nn.Identity()
        return list(np.asarray(model.predict(list(zip(*columns, strict=True)), **settings)))

    return outputs


def _has_its_own_activation(source: Source, task: Task) -> bool:
    return task.name == source.task and isinstance(task, Scoring) and task.sigmoid == source.origin.sigmoid


def _check_tokens(source: Source, encoder: TextEncoder) -> None:
    if source.tokenizer is None:
        return
    text = [awkward_text(source.tokenizer)]
    row = text_rows(text, text) if encoder.inputs.pairs else text_rows(text)
    if _library_inputs(source, encoder, row)["input_ids"].tolist() != encoder(row).feed([0])["input_ids"].tolist():
        raise mismatch(source, "transformers", "the tokens of a text differ")


def _check_answers(source: Source, task: Task, logits: list[Array]) -> None:
    """The labels and scores that the pipeline makes of these logits, unless the user has asked for another task."""
    if task.name != source.task or source.activation or not source.classes:
        return
    if not (isinstance(task, Classification | MultiLabel) or _has_its_own_activation(source, task)):
        return
    # Only its last step, which is the same for images. A whole pipeline would log an error for the user's own class.
    postprocess = partial(transformers.TextClassificationPipeline.postprocess, SimpleNamespace(model=source.reference))
    for row in logits:
        said = postprocess({"logits": torch.tensor(row).reshape(1, -1)}, top_k=None)
        columns = {name: column[0] for name, column in task.columns(row[None]).items()}
        if isinstance(task, MultiLabel):
            wanted = {f"score_{entry['label']}": entry["score"] for entry in said}
        else:
            best = said[row.argmax()]
            wanted = {"score": best["score"]} | ({"label": str(best["label"])} if "label" in columns else {})
        for name, value in wanted.items():
            own = columns.get(name, np.nan)
            if not (own == value if isinstance(value, str) else np.isclose(own, value, atol=1e-4)):
                raise mismatch(source, "transformers' pipeline", f"its {name} is {value}, and Paring's {own}")
