"""Compiles a chat template as transformers does, in Jinja's sandbox."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from .errors import UserError

ADDED = "{# added by minigrpo #}"  # in an exported template, the rest of such a line is ours


class GenerationTag(Extension):
    """Some templates mark the assistant's text with {% generation %}. The mark renders as nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class DictMaker:
    """Stands for `dict`, whose unbound methods would let a template change what the sandbox keeps it from changing."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class PublicNamespace(Namespace):
    """Python itself would call what a template stored under a name such as `__html__`."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a name in a namespace cannot begin with an underscore: {name!r}")
        super().__setitem__(name, value)


def tojson(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def plain_data(value: Any) -> Any:
    """A template is a stranger's code, and must not be handed an object with methods, such as a `Path`."""
    return json.loads(json.dumps(value, default=str))


def compile_template(template: str, folder: Path, day: datetime) -> jinja2.Template:
    """Compile in Jinja's sandbox, with the settings and helpers that transformers gives a chat template."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    extensions: list[Any] = [GenerationTag, "jinja2.ext.loopcontrols"]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    jinja.filters["tojson"] = tojson
    jinja.globals.update(raise_exception=raise_exception, strftime_now=day.strftime)
    jinja.globals.update(dict=DictMaker(), namespace=PublicNamespace)
    try:
        return jinja.from_string(template)
    except jinja2.TemplateError as error:
        raise UserError(f"the chat template of {folder} is broken: {error}") from error


def original(template: str) -> str:
    added = re.escape(ADDED)
    return re.sub(rf"\A{added}.*\n|{added}.*", "", template)
