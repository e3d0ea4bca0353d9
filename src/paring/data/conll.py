"""CoNLL files: a word and its tag on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator

from paring.errors import InputError

COLUMNS = ["tokens", "ner_tags"]
_FIELD = re.compile(r"[^ \t\r\n]+")
_COMMENT = re.compile(r"#(?: ?[\w.]+ = | newdoc| newpar| id )|-DOCSTART-")
_TAG = re.compile(r"[BIESLU][-_]\S+|[^a-z\d]+")
_UNIVERSAL_FIELDS = 10  # CoNLL-U: a number, the word, its lemma, its part of speech, and six more


def looks_like_conll(head: list[str]) -> bool:
    """Whether the first lines of a text file each hold a word and tags, as the usual `train.txt` does."""
    words = [_fields(line) for line in head if line.strip() and not _COMMENT.match(line)]
    if len({len(fields) for fields in words}) != 1 or len(words[0]) < 2:
        return False
    if any(" " in fields[0] for fields in words):
        return False
    tags = {fields[-1] for fields in words}
    has_sentences = any(not line.strip() for line in head[:-1])
    return all(map(_TAG.fullmatch, tags)) and (has_sentences or "O" in tags) and any(map(str.isupper, tags))


def sentences(lines: Iterable[str]) -> Iterator[list[str]]:
    """Each sentence's words, and its tags, between spaces. The tag is a line's last field."""
    sentence: list[list[str]] = []
    width = 0
    for number, line in enumerate(lines, 1):
        if _COMMENT.match(line):
            continue
        if fields := _fields(line):
            width = width or len(fields)
            if len(fields) != width:
                raise InputError(
                    f"line {number:,} has {len(fields)} fields, and the lines before it have {width}. "
                    "Give each line one word and its tags"
                )
            sentence.append(fields)
        elif sentence:
            yield _words_and_tags(sentence)
            sentence = []
    if sentence:
        yield _words_and_tags(sentence)


def _fields(line: str) -> list[str]:
    return line.strip().split("\t") if "\t" in line.strip() else _FIELD.findall(line)


def _words_and_tags(sentence: list[list[str]]) -> list[str]:
    width = len(sentence[0])
    if width == _UNIVERSAL_FIELDS:
        pairs = [(fields[1], fields[3]) for fields in sentence if fields[0].isdigit()]
    else:
        pairs = [(fields[0], fields[-1]) for fields in sentence]
    words = " ".join(word for word, _ in pairs)
    tags = " ".join(tag for _, tag in pairs)
    return [words, tags if width > 1 else ""]
