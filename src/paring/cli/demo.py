"""The demo's model and data."""

import re
from pydoc_data.topics import topics

DEMO_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def demo_sentences() -> list[str]:
    """The sentences of the language reference that every Python installation carries."""
    paragraphs = (" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n"))
    sentences = (sentence for paragraph in paragraphs for sentence in re.split(r"(?<=[.:]) (?=[A-Z])", paragraph))
    return list(dict.fromkeys(s for s in sentences if 4 <= len(s.split()) <= 60 and not re.search(r"[-=*]{4}", s)))
