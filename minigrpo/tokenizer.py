"""Text <-> token ids, with the checkpoint's own chat template."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from .errors import UserError, read_json, read_text
from .templates import compile_template, original, plain_data

Prompt = list[dict[str, str]] | str  # chat messages, or plain text that gets no template

# Stands inside special tokens that a user typed, while the template runs. Unicode reserves it for such internal use.
DISARM = "\ufdd0"
OPEN_END = "\ufdd1"  # reserved too; marks where a message is cut, before the template closes it
# Rendered, this shows what a template puts after an assistant's message.
MARKED_CHAT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": DISARM}]


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        *,
        stop_text: str = "",  # a completion ends once it holds this
        raw_prompts: bool = False,  # whether plain prompts already hold the chat template's special tokens
        template_arguments: dict[str, Any] | None = None,
        date: datetime | None = None,  # for a template that shows it; by default, today
    ) -> None:
        self.folder, self.stop_text, self.raw_prompts = folder, stop_text, raw_prompts
        source = read_text(folder / "tokenizer.json")
        try:
            self.backend = load_backend(source)
        except Exception as error:  # `tokenizers` raises the base class
            raise UserError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        # With this scheme, Metaspace puts a space before a prompt's first text, and none after a special token.
        later = re.sub(r'"prepend_scheme"\s*:\s*"first"', '"prepend_scheme": "never"', source)
        self.later_backend = self.backend if later == source else load_backend(later)
        self.special = {a["content"]: a["id"] for a in json.loads(source)["added_tokens"] if a["special"]}
        vocabulary = self.backend.get_vocab()
        self.known_ids = frozenset(vocabulary.values())
        self.longest = max(map(len, vocabulary))  # characters in one token
        self.may_end_stop_text = cache(self.has_last_character)
        self.text_of = lru_cache(maxsize=4096)(self.text)  # the reward and both logs read each completion
        longest_first = sorted(self.special, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
        named = {k: v["content"] if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")}
        self.arguments = {k: v for k, v in named.items() if isinstance(v, str)} | (template_arguments or {})
        file = folder / "chat_template.jinja"
        template = read_text(file) if file.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.template_source = source = original(template or "")  # an export's opening is for its own run alone
        self.template = compile_template(source, folder, date or datetime.now()) if source.strip() else None
        self.thought_end = ""  # text that follows the template's cue for the assistant

        # A completion ends at any EOS that the checkpoint names, and at the token that closes the assistant's turn.
        stops = [self.backend.token_to_id(self.arguments.get("eos_token", "")), self.end_of_turn()]
        for name in ("generation_config.json", "config.json"):
            ids = optional(name).get("eos_token_id")
            stops += ids if isinstance(ids, list) else [ids]
        self.stops = [stop for stop in stops if stop is not None]
        self.stop_ids = frozenset(self.stops)

    def encode(self, prompt: Prompt, tools: Any = None) -> list[int]:
        """Ids of a chat, ready for the assistant's turn; or of a plain string, which gets no template."""
        if isinstance(prompt, str) and not self.is_raw(prompt):
            return self.encode_texts([prompt], add_start=True)[0].ids
        return self.encode_pieces(self.pieces(prompt, tools), opens=True)

    def is_raw(self, prompt: str) -> bool:
        return self.raw_prompts and self.special_pattern.search(prompt) is not None

    def pieces(self, prompt: Prompt, tools: Any = None) -> list[int | str]:
        """Special tokens' ids and the text between. Only the template makes them: in a message they are text."""
        if isinstance(prompt, str):
            return self.split(prompt) if self.is_raw(prompt) else [prompt]
        chat = [{"content": ""} | self.disarm(message) for message in prompt]
        tools = self.disarm(tools)
        if chat and chat[-1]["role"] == "assistant":
            chat[-1]["content"] += OPEN_END
            return self.split(self.render(chat, False, tools).rpartition(OPEN_END)[0])
        return self.split(self.render(chat, True, tools) + self.thought_end)

    def split(self, rendered: str) -> list[int | str]:
        return [self.special.get(p, p.replace(DISARM, "")) for p in self.special_pattern.split(rendered) if p]

    def decode(self, completion: Sequence[int]) -> str:
        """The text that a reward sees: every token, special ones too, but the final stop token."""
        stopped = bool(completion) and completion[-1] in self.stop_ids
        return self.text_of(tuple(completion[: len(completion) - stopped]))

    def ended(self, completion: Sequence[int]) -> bool:
        """Whether the last token ends the completion: it is a stop token, or it completes the stop text."""
        if completion[-1] in self.stop_ids:
            return True
        # Decoding is slow, so it waits for a token that could complete the text.
        return self.may_end_stop_text(completion[-1]) and self.stop_text in self.decode(completion)

    def has_last_character(self, token: int) -> bool:
        """Whether a token has the stop text's last character, or a byte of it. Any token may begin with a space."""
        text = self.text([token])
        return bool(self.stop_text) and (self.stop_text[-1].strip(" ") in text or "\ufffd" in text)

    def text(self, tokens: Sequence[int]) -> str:
        text = ""
        # A head may have more rows than the tokenizer has tokens. The backend would drop their ids without a trace.
        for known, run in groupby(tokens, self.known_ids.__contains__):
            ids = list(run)
            text += self.backend.decode(ids, skip_special_tokens=False) if known else "\ufffd" * len(ids)
        return text

    def encode_pieces(self, pieces: list[int | str], opens: bool) -> list[int]:
        ids: list[int] = []
        for n, piece in enumerate(pieces):
            ids += [piece] if isinstance(piece, int) else self.encode_texts([piece], False, opens and n == 0)[0].ids
        return ids

    def encode_texts(self, texts: list[str], add_start: bool, opens: bool = True) -> list[Any]:
        """`opens` says whether the texts begin a prompt, or come after a special token."""
        backend = self.backend if opens else self.later_backend
        if hasattr(tokenizers.Tokenizer, "compile"):
            return backend.encode_batch(texts, add_special_tokens=add_start, encode_special_tokens=True)
        return backend.encode_batch_fast(texts, add_special_tokens=add_start)

    def disarm(self, text: Any) -> Any:
        """Text, or a message with all the text in it. A message's null fields are left out."""
        if isinstance(text, dict):
            kept = {key: value for key, value in text.items() if value is not None or "role" not in text}
            return {self.disarm(key): self.disarm(value) for key, value in kept.items()}
        if isinstance(text, list | tuple):
            return list(map(self.disarm, text))
        return self.special_pattern.sub(lambda match: DISARM.join(match[0]), text) if isinstance(text, str) else text

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool, tools: Any = None) -> str:
        if self.template is None:
            raise UserError(f"{self.folder} has no chat template: use an instruction-tuned model, or plain prompts")
        try:
            given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
            given |= {"tools": tools} if tools else {}
            return self.template.render(plain_data({"tools": None, "documents": None} | self.arguments | given))
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template of {self.folder} failed: {error}") from error

    def end_of_turn(self) -> int | None:
        """The special token that the template puts right after an assistant's message."""
        if self.template is None:
            return None
        chat = self.render(MARKED_CHAT, False)
        match = self.special_pattern.match(chat.rpartition(DISARM)[2].lstrip())
        return self.special[match[0]] if match else None


def load_backend(source: str) -> Any:
    """A tokenizer of `tokenizers` 0.x or 1.x that neither pads, truncates, nor reads special tokens out of text."""
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(json.loads(source) | {"padding": None, "truncation": None}))
    if hasattr(backend, "compile"):
        return backend.compile()
    backend.encode_special_tokens = True  # 1.x takes this as an argument of `encode`
    return backend
