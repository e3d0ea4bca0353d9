"""Telling what was done to a network, and on what evidence."""

from paring.graph.layers import IntegerLinear, IntegerTable
from paring.graph.network import Network
from paring.graph.stack import Stack
from paring.plan.job import Job
from paring.report.measurements import Layer


def layers(original: Network, compressed: Network) -> list[Layer]:
    return [
        Layer(
            before.name, "heads" if before.attends else "neurons", before.units, after.units, before.width, after.width
        )
        for (before, _), (after, _) in zip(original.sublayers(), compressed.sublayers(), strict=True)
    ]


def steps(original: Network, compressed: Network, *, retrained: bool) -> list[str]:
    said = []
    stacks = compressed.find(Stack).values()
    if any(layer.attends for layer, _ in compressed.sublayers()):
        narrows = any(stack.first_only for stack in stacks)
        said.append(
            "Padding is skipped, and query, key and value are one product"
            + ("; the last layers compute only the first token." if narrows else ".")
        )
    cut = layers(original, compressed)
    if any(layer.after < layer.before for layer in cut):
        kept = [
            f"{sum(layer.after for layer in kind):,} of {sum(layer.before for layer in kind):,} {unit}"
            for unit in ("heads", "neurons")
            if (kind := [layer for layer in cut if layer.unit == unit])
        ]
        said.append(f"Distilled while pruning, down to {' and '.join(kept)}.")
    for before, after in {(layer.width_before, layer.width_after) for layer in cut}:
        if after < before:
            said.append(f"The residual stream was narrowed from {before:,} to {after:,} channels while distilling.")
    if any(embeddings.folded for embeddings in compressed.embeddings().values()):
        said.append("The embedding tables were narrowed with it.")
    if products := compressed.find(IntegerLinear):
        said.append(
            f"{len(products)} matrix products run in integers (7-bit weights, 8-bit activations with fixed ranges)"
            + (", retrained without labels." if retrained else ".")
        )
    for table in compressed.find(IntegerTable).values():
        fine = len(table.fine_entries())
        said.append(
            f"An embedding table keeps all of its {len(table.codes):,} entries, at {table.bits} bits"
            + (f"; the {fine:,} commonest at 8." if fine else ".")
        )
    return said


def evidence(job: Job, checked: int) -> str:
    if job.check_is_given:
        origin = f"{checked:,} rows of {job.check.origin}, as given for evaluation"
    else:
        origin = f"{checked:,} rows held out of {job.check.origin}"
    if checked < len(job.check):
        origin += f" (a random sample of {len(job.check):,}, to keep to the time)"
    text = (
        f"Quality was checked on {origin}. Neither they nor their near-duplicates were used to train or shape "
        f"any candidate; {len(job.train):,} other rows were, without their labels."
    )
    if job.labels is None:
        return f"{text} No labels were used, so the measure is likeness to the original's own answers."
    return f"{text} If the original was trained on the checked rows, they flatter it and its copies."
