"""Text <-> token ids, with the checkpoint's own chat template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import UserError, read_json, read_text
from ..task import Prompt

# Stands inside special tokens that a user typed, while the template runs. Unicode reserves it for such internal use.
DISARM = "\ufdd0"


class Tokenizer:
    def __init__(self, folder: Path, template_arguments: Mapping[str, Any] | None = None) -> None:
        self.folder = folder
        source = read_text(folder / "tokenizer.json")
        try:
            self.backend = load_backend(source)
        except Exception as error:  # `tokenizers` raises the base class
            raise UserError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        self.special = {a["content"]: a["id"] for a in json.loads(source)["added_tokens"] if a["special"]}
        self.longest = max(map(len, self.backend.get_vocab()))  # characters in one token
        longest_first = sorted(self.special, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
        named = {k: v["content"] if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")}
        self.arguments = {k: v for k, v in named.items() if isinstance(v, str)} | dict(template_arguments or {})
        file = folder / "chat_template.jinja"
        template = read_text(file) if file.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.template = compile_template(template, folder) if template else None

        # A completion ends at any EOS that the checkpoint names, and at the token that closes the assistant's turn.
        stops = [self.backend.token_to_id(self.arguments.get("eos_token", "")), self.end_of_turn()]
        for name in ("generation_config.json", "config.json"):
            ids = optional(name).get("eos_token_id")
            stops += ids if isinstance(ids, list) else [ids]
        self.stop_ids = frozenset(stop for stop in stops if stop is not None)

    def encode(self, prompt: Prompt) -> list[int]:
        """Ids of a chat, ready for the assistant's turn; or of a plain string, which gets no template."""
        plain = isinstance(prompt, str)
        return [
            token
            for piece in self.pieces(prompt)
            for token in ([piece] if isinstance(piece, int) else self.encode_texts([piece], plain)[0].ids)
        ]

    def lengths(self, prompts: Sequence[Prompt], limit: int) -> Iterator[int]:
        """Each prompt's length in tokens, or `limit + 1` if it is too long to be worth counting."""
        for start in range(0, len(prompts), 1024):  # in batches, to use every core and count repeated text once
            chats = [self.pieces(prompt) for prompt in prompts[start : start + 1024]]
            texts = list(
                {p for pieces in chats for p in pieces if isinstance(p, str) and len(p) <= limit * self.longest}
            )
            counts = dict(zip(texts, map(len, self.encode_texts(texts, False)), strict=True))
            for prompt, pieces in zip(prompts[start : start + 1024], chats, strict=True):
                added = len(self.encode("")) if isinstance(prompt, str) else 0
                yield added + sum(1 if isinstance(piece, int) else counts.get(piece, limit + 1) for piece in pieces)

    def pieces(self, prompt: Prompt) -> list[int | str]:
        """Special tokens' ids and the text between. Only the template makes them: in a message they are text."""
        if isinstance(prompt, str):
            return [prompt]
        text = self.render([message | {"content": self.disarm(message["content"])} for message in prompt], True)
        return [self.special.get(p, p.replace(DISARM, "")) for p in self.special_pattern.split(text) if p]

    def decode(self, completion: Sequence[int]) -> str:
        """The text that a reward sees: every token, special ones too, but the final stop token."""
        stopped = bool(completion) and completion[-1] in self.stop_ids
        return self.backend.decode(list(completion[: len(completion) - stopped]), skip_special_tokens=False)

    def encode_texts(self, texts: list[str], add_start: bool) -> list[Any]:
        if hasattr(tokenizers.Tokenizer, "compile"):
            return self.backend.encode_batch(texts, add_special_tokens=add_start, encode_special_tokens=True)
        return self.backend.encode_batch_fast(texts, add_special_tokens=add_start)

    def disarm(self, text: str) -> str:
        return self.special_pattern.sub(lambda match: DISARM.join(match[0]), text)

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        if self.template is None:
            raise UserError(f"{self.folder} has no chat template: use an instruction-tuned model, or plain prompts")
        try:
            given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
            return self.template.render({"tools": None, "documents": None} | self.arguments | given)
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template of {self.folder} failed: {error}") from error

    def end_of_turn(self) -> int | None:
        """The special token that the template puts right after an assistant's message."""
        if self.template is None:
            return None
        chat = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": DISARM}], False)
        match = self.special_pattern.match(chat.rpartition(DISARM)[2].lstrip())
        return self.special[match[0]] if match else None


def load_backend(source: str) -> Any:
    """A tokenizer of `tokenizers` 0.x or 1.x that neither pads, truncates, nor reads special tokens out of text."""
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(json.loads(source) | {"padding": None, "truncation": None}))
    if hasattr(backend, "compile"):
        return backend.compile()
    backend.encode_special_tokens = True  # 1.x takes this as an argument of `encode`
    return backend


class GenerationTag(Extension):
    """Some templates mark the assistant's text with {% generation %}. The mark renders as nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(template: str, folder: Path) -> jinja2.Template:
    """Compile in Jinja's sandbox, with the settings and helpers that transformers gives a chat template."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    extensions: list[Any] = [GenerationTag, "jinja2.ext.loopcontrols"]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        return jinja.from_string(template)
    except jinja2.TemplateError as error:
        raise UserError(f"the chat template of {folder} is broken: {error}") from error
