"""Text to what an encoder-decoder model takes. A row is a text, and the answer that the model is led along."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from paring.data.rows import TEXT_KEYS, Rows, text_rows
from paring.serve.encoding import Encoded
from paring.serve.prompts import PromptEncoder, PromptInputs, single_texts, text_caches
from paring.serve.session import Feed, Session
from paring.tasks.sequences import ANSWER_IDS, ANSWER_MASK
from paring.tasks.task import FORCED

LONGEST_ANSWER = 64  # in tokens, of those that are trained on or judged
_TIMED_TEXT = 32  # tokens
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 2048, 64


class SequenceEncoder(PromptEncoder):
    def __init__(self, tokenizer: Tokenizer, inputs: PromptInputs) -> None:
        super().__init__(tokenizer, inputs)
        assert inputs.start_id is not None
        self._start = inputs.start_id

    def texts(self, rows: Rows) -> Encoded:
        """Without their answers."""
        return self._text(replace(rows, inputs=dict(list(rows.inputs.items())[:1])))

    def __call__(self, rows: Rows) -> Encoded:
        texts = self.texts(rows)
        given = rows.inputs.get(TEXT_KEYS[1], np.full(len(rows), "", object)).tolist()
        answers = [
            self._led(answer.ids) for answer in self.tokenizer.encode_batch_fast(given, add_special_tokens=False)
        ]
        lengths = np.fromiter(map(len, answers), np.intp, len(answers))

        def feed(chosen: Sequence[int] | NDArray[np.intp]) -> Feed:
            real = np.arange(lengths[chosen].max()) < lengths[chosen][:, None]
            ids = np.zeros(real.shape, np.int64)
            ids[real] = [token for row in chosen for token in answers[row]]
            forced = np.zeros_like(real)
            forced[:, 1] = self.inputs.rules.forced_bos_token_id is not None
            answer = {ANSWER_IDS: ids, ANSWER_MASK: real.astype(np.int64), FORCED: forced}
            return texts.feed(chosen) | answer | self.cache(len(ids), 0)

        return Encoded(texts.lengths + lengths, feed)

    def _led(self, ids: list[int]) -> list[int]:
        """An answer as the decoder reads it. A forced first token, such as a language's, isn't in its text."""
        forced = self.inputs.rules.forced_bos_token_id
        opening = [] if forced is None or ids[:1] == [forced] else [forced]
        longest = min(LONGEST_ANSWER, self.inputs.context - 1)
        return [self._start, *[*opening, *ids, self.inputs.stop_ids[0]][:longest]]

    def cache(self, rows: int, length: int, text_length: int = 0) -> Feed:
        """The answer's own, and the keys and values of the text that it attends to."""
        own = super().cache(rows, length)
        texts = zip(text_caches(own), super().cache(rows, text_length).values(), strict=True)
        return own | dict(texts)

    def made_up_step(self, rows: int, length: int, past: int) -> Feed:
        generator, vocabulary = np.random.default_rng(0), self.tokenizer.get_vocab_size()
        text = min(_TIMED_TEXT, self.inputs.max_length)
        blanks = self.cache(rows, past, text * bool(past))
        return {
            "input_ids": generator.integers(vocabulary, size=(rows, text)),
            "attention_mask": np.ones((rows, text), np.int64),
            ANSWER_IDS: generator.integers(vocabulary, size=(rows, length)),
            ANSWER_MASK: np.ones((rows, past + length), np.int64),
        } | {name: generator.random(blank.shape, np.float32) for name, blank in blanks.items()}

    def steps(self, session: Session, texts: Feed, chosen: list[NDArray[np.int64]]) -> Iterator[NDArray[np.float32]]:
        """The logits (rows, tokens) for each place of the answers. Add its tokens to `chosen` before the next."""
        rows = len(texts["input_ids"])
        cache = self.cache(rows, 0)
        while True:
            latest = chosen[-1] if chosen else np.full(rows, self._start)
            answer = {ANSWER_IDS: latest[:, None], ANSWER_MASK: np.ones((rows, len(chosen) + 1), np.int64)}
            logits, *kept = session.all_outputs(texts | answer | cache)
            cache = dict(zip(cache, kept, strict=True))
            yield logits[:, -1]

    def answers(self, session: Session, rows: Rows, most_tokens: int) -> NDArray[np.object_]:
        """The likeliest token at each step, of those that the model's generation settings allow."""
        single_texts(rows)
        encoded, found = self._text(rows), np.empty(len(rows), object)
        for batch in encoded.by_length(_TOKENS_AT_ONCE):
            chosen: list[NDArray[np.int64]] = []
            lengths, is_open = np.zeros(len(batch), int), np.ones(len(batch), bool)
            feed = encoded.feed(batch)
            texts = [
                ids[mask != 0].tolist() for ids, mask in zip(feed["input_ids"], feed["attention_mask"], strict=True)
            ]
            written: list[list[int]] = [[] for _ in batch]
            for logits in self.steps(session, feed, chosen):
                for row, text, tokens in zip(logits, texts, written, strict=True):
                    tokens.append(int(self.inputs.rules.apply(row, text, [self._start], tokens, most_tokens).argmax()))
                chosen.append(np.array([tokens[-1] for tokens in written]))
                is_open &= ~np.isin(chosen[-1], self.inputs.stop_ids)
                lengths += is_open
                if len(chosen) >= min(most_tokens, self.inputs.context - 1) or not is_open.any():
                    break
            answers = [tokens[:length] for tokens, length in zip(written, lengths, strict=True)]
            found[batch] = self.tokenizer.decode_batch(answers)
        return found

    def answered(self, session: Session, rows: Rows, seconds: float) -> Rows:
        """As many of the first rows as take about this long, each with the model's own answer."""
        end, answers = time.monotonic() + seconds, list[str]()
        while len(answers) < len(rows) and (not answers or time.monotonic() < end):
            some = rows.take(slice(len(answers), len(answers) + max(_ROWS_AT_ONCE, len(answers) // 4)))
            answers.extend(self.answers(session, some, LONGEST_ANSWER))
        return with_answers(rows.take(slice(len(answers))), answers)


def with_answers(rows: Rows, answers: Sequence[str] | NDArray[np.object_]) -> Rows:
    return replace(rows, inputs=text_rows(single_texts(rows), answers).inputs)
