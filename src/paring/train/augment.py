"""New inputs made from the user's rows. They needn't keep their meaning: the teacher labels anything."""

import random

import numpy as np
import torch
from torch import Tensor

from paring.data.rows import Rows, text_rows
from paring.ir.network import Network
from paring.serve.encoding import TextEncoder
from paring.train.devices import mixed_precision

_SIMILAR_TOKENS = 24
_MOST_SWAPPED = 0.3
_SMALLEST_CROP = 0.6  # of a side


def remix(rows: Rows, count: int, generator: np.random.Generator) -> Rows:
    """Rows that are spliced with others, cropped, or have words dropped, inserted or replaced."""
    draws = random.Random(int(generator.integers(2**63)))
    # Drawn by length, so that each word of the data is as likely as any other.
    sizes = np.fromiter(map(len, next(iter(rows.inputs.values()))), float) + 1
    own, other = (rows.take(generator.choice(len(rows), count, p=sizes / sizes.sum())) for _ in range(2))
    columns = zip(own.inputs.values(), other.inputs.values(), strict=True)
    return text_rows(*([_remix(a, b, draws) for a, b in zip(*pair, strict=True)] for pair in columns))


def _remix(text: str, other: str, draws: random.Random) -> str:
    words, donor = text.split(), other.split()
    if not words or not donor:
        return text
    cut, join = draws.randint(0, len(words)), draws.randint(0, len(donor) - 1)
    kind = draws.random()
    if kind < 0.35:
        words = words[: max(cut, 1)] + donor[join:]
    elif kind < 0.6:
        words = words[:cut] + donor[join : join + draws.randint(1, 4)] + words[cut + draws.randint(0, 3) :]
    elif kind < 0.75:
        words = [word for word in words if draws.random() > 0.15] or words
    return " ".join(words)


def jitter(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Each of the images (rows, channels, height, width) cropped to a random part, and mirrored or not."""
    height, width = images.shape[2:]

    def changed(image: Tensor) -> Tensor:
        tall, wide = (max(1, round(side * generator.uniform(_SMALLEST_CROP, 1))) for side in (height, width))
        top, left = generator.integers(height - tall + 1), generator.integers(width - wide + 1)
        part = image[None, :, top : top + tall, left : left + wide]
        part = torch.nn.functional.interpolate(part, (height, width), mode="bicubic")
        return part.flip(3) if generator.random() < 0.5 else part

    return torch.cat(list(map(changed, images)))


def blend(batch: dict[str, Tensor], generator: np.random.Generator) -> dict[str, Tensor]:
    """Each row of these arrays moved part of the way to another, mostly a short part."""
    first = next(iter(batch.values()))
    others, ways = generator.permutation(len(first)), torch.tensor(generator.beta(1, 3, len(first))).to(first)
    return {
        name: values.lerp(values[others], ways.view(-1, *[1] * (values.ndim - 1))) for name, values in batch.items()
    }


class TokenSwapper:
    """Swaps tokens for ones near them in the embedding table, which teaches words that the sample lacks."""

    def __init__(self, table: Tensor, fixed: list[int], seed: int) -> None:
        self._directions = torch.nn.functional.normalize(table - table.mean(0))
        self._fixed = torch.zeros(len(table), dtype=torch.bool, device=table.device)
        self._fixed[fixed] = True
        self._similar = torch.full((len(table), _SIMILAR_TOKENS), -1, device=table.device)
        self._generator = torch.Generator(table.device).manual_seed(seed)

    @classmethod
    def of(cls, network: Network, encoder: TextEncoder, seed: int) -> "TokenSwapper | None":
        """None if no table has an entry for each token."""
        tokens = encoder.tokenizer.get_vocab_size()
        table = network.word_table(tokens)
        if table is None or tokens <= 4 * _SIMILAR_TOKENS:
            return None
        fixed = [*encoder.tokenizer.get_added_tokens_decoder(), encoder.inputs.pad_id]
        return cls(table, fixed, seed)

    def __call__(self, batches: list[Tensor]) -> None:
        """Change batches of ids (rows, length) in place, each row at a rate of its own."""
        chosen = [
            (self._draw(ids.shape) < _MOST_SWAPPED * self._draw((len(ids), 1))) & ~self._fixed[ids] for ids in batches
        ]
        self._look_up(torch.cat([ids[mask] for ids, mask in zip(batches, chosen, strict=True)]).unique())
        for ids, mask in zip(batches, chosen, strict=True):
            ids[mask] = self._similar[ids[mask], (self._draw(ids[mask].shape) * _SIMILAR_TOKENS).long()]

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._fixed.device)

    def _look_up(self, tokens: Tensor) -> None:
        with mixed_precision(tokens.device):
            for block in tokens[self._similar[tokens, 0] < 0].split(1024):
                closeness = (self._directions[block] @ self._directions.T).masked_fill_(self._fixed, -2)
                self._similar[block] = closeness.topk(_SIMILAR_TOKENS + 1).indices[:, 1:]
