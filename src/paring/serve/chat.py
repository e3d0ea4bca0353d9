"""Messages to a prompt, through a model's chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paring.errors import InputError, first_line

Messages = Sequence[Mapping[str, str]]


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. In a prompt it is only its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def chat_prompt(folder: Path, messages: Messages) -> str:
    """`folder` holds a tokenizer as transformers saves it."""
    is_well_formed = all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in messages)
    if not messages or not is_well_formed:
        raise InputError("A prompt is one text, or a list of messages, each with a 'role' and a 'content'.")
    if not (template := folder / "chat_template.jinja").is_file():
        raise InputError("This model has no chat template. Give the prompt as one text.")
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    # A token that the model lacks is stored as null. Left undefined, it prints as nothing.
    special = {name: token for name, token in settings.items() if name.endswith("_token") and isinstance(token, str)}
    # The template comes with the model, so it runs in a sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    try:
        chat = environment.from_string(template.read_text("utf-8"))
        return chat.render(messages=messages, tools=None, documents=None, add_generation_prompt=True, **special)
    except jinja2.TemplateError as error:
        raise InputError(f"The chat template refuses these messages: {first_line(error)}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
