"""The demo's model and data: a search reranker, and the language reference that every Python installation carries."""

import random
import re
from pydoc_data.topics import topics

DEMO_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def demo_pairs() -> list[tuple[str, str]]:
    """Queries and passages: each sentence with the title of its own section, and with that of another."""
    titles = {sentence: text.partition("\n")[0] for text in topics.values() for sentence in _sentences(text)}
    others = random.Random(0).sample(list(titles.values()), len(titles))
    return list(dict.fromkeys([*zip(titles.values(), titles, strict=True), *zip(others, titles, strict=True)]))


def _sentences(text: str) -> list[str]:
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    sentences = (sentence for paragraph in paragraphs for sentence in re.split(r"(?<=[.:]) (?=[A-Z])", paragraph))
    return [s for s in sentences if 4 <= len(s.split()) <= 60 and not re.search(r"[-=*]{4}", s)]
