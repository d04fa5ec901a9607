"""Chat templates, compiled as transformers compiles them."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import UserError


class GenerationTag(Extension):
    """Some templates mark the assistant's text with {% generation %}. The mark renders as nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(template: str, folder: Path, date: str | None) -> jinja2.Template:
    """Compile in Jinja's sandbox, with the settings and helpers that transformers gives a chat template."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    try:
        day = datetime.fromisoformat(date) if date else datetime.now()
    except ValueError as error:
        raise UserError(f"--date must be like 2025-12-31, not {date!r}") from error
    extensions: list[Any] = [GenerationTag, "jinja2.ext.loopcontrols"]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals.update(raise_exception=raise_exception, strftime_now=day.strftime)
    try:
        return jinja.from_string(template)
    except jinja2.TemplateError as error:
        raise UserError(f"the chat template of {folder} is broken: {error}") from error
