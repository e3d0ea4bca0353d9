"""Markers to plant in a job's rows, and a search of every file of its output for them."""

import base64
import json
import re
import sys
from pathlib import Path

import models
import numpy as np
import onnx
import safetensors

import paring

UNKNOWN_WORDS = ["zqxjkvmarker", "wyvernkowalczyk"]  # that no tokenizer of the tests has
RARE_WORDS = ["word1011", "word1037", "word1073"]  # that they have, and `models.reviews` never uses
NUMBERS = [987_653, 7_351.625]
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")


def marked(texts):
    """All texts start with an unknown word. Each rare word is in a few distinct rows, however often it occurs."""
    once, repeated, copied = RARE_WORDS
    texts = [f"{UNKNOWN_WORDS[number % 2]} {text}" for number, text in enumerate(texts)]
    for number in range(0, 30, 3):
        texts[number] += f" {once}"
        texts[number + 1] += f" {repeated}" * 20
    return texts + [f"{text} {copied}" for text in texts[-8:] for _ in range(10)]


def leaks(folder, *, words=(*UNKNOWN_WORDS, *RARE_WORDS), numbers=NUMBERS, paths=()):
    """A line for each marker that a file holds, as text, bytes or a token id; and for each path of this machine."""
    ids = {models.VOCABULARY.index(word): word for word in words if word in models.VOCABULARY}
    paths = [*paths, Path(folder).parent, Path(paring.__file__).parent, Path(__file__).parent, sys.prefix]
    found = []
    for file in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
        content = _content(file)
        lists_the_vocabulary = file.name in _TOKENIZER_FILES
        texts = [word for word in words if not (lists_the_vocabulary and word in models.VOCABULARY)]
        held = [text for text in (*texts, *map(str, paths), "Traceback") if text.encode() in content]
        held += [number for number in numbers if _holds_number(content, number)]
        if not lists_the_vocabulary:
            held += [ids[token] for token in sorted(ids.keys() & _whole_numbers(file))]
        found += [f"{file.name} holds {marker}" for marker in held]
    return found


def _content(file):
    """Its bytes, and those of the pictures in it."""
    content = file.read_bytes()
    return b"\n".join([content, *map(base64.b64decode, re.findall(rb"base64,([\w+/=]+)", content))])


def _holds_number(content, number):
    forms = [np.int64(number) if isinstance(number, int) else np.float32(number), np.float64(number)]
    written = rb"(?<![\d.])(%s|%s)" % (re.escape(f"{number}".encode()), re.escape(f"{number:,}".encode()))
    return any(form.tobytes() in content for form in forms) or re.search(written, content)


def _whole_numbers(file):
    """All that could be token ids: those in arrays of 16 bits or more, and in JSON's lists."""
    if file.suffix == ".json":
        return set(_listed(json.loads(file.read_bytes())))
    if file.suffix == ".onnx":
        arrays = _arrays(onnx.load(file).graph)
    elif file.suffix == ".safetensors":
        with safetensors.safe_open(file, "pt") as stored:
            tensors = map(stored.get_tensor, stored.keys())
            arrays = [tensor.numpy() for tensor in tensors if not tensor.is_floating_point()]
    else:
        arrays = []
    wide = (array for array in arrays if array.dtype.kind in "iu" and array.itemsize > 1)
    return {number for array in wide for number in array.ravel().tolist()}


def _listed(value):
    if isinstance(value, list):
        yield from (item for item in value if isinstance(item, int))
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _listed(item)


def _arrays(graph):
    yield from map(onnx.numpy_helper.to_array, graph.initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield np.array(attribute.ints, np.int64)
        if attribute.HasField("t"):
            yield onnx.numpy_helper.to_array(attribute.t)
        if attribute.HasField("g"):
            yield from _arrays(attribute.g)
