"""Chats as public data has them, brought to one form: a list of messages, each with a `role` and text as `content`.

A message has `role` and `content`, or ShareGPT's `from` and `value`, and a `system` column comes first. Text parts are
joined by line breaks, and any other part is refused. A null `content` is empty, and other null fields, with which
Parquet pads objects, are dropped. A `completion` may be a chat of one assistant's message.

Outside `messages` and `conversations`, an assistant's last message is prompt if it is the same in all chats, or a
`completion` goes on from it, or at most half of the chats have one.
"""

import json
import re
from typing import Any

from ..config import Config
from ..errors import UserError, say
from .data import Row

Message = dict[str, Any]
WHOLE_CHATS = ("messages", "conversations")  # by custom, such a column holds the answer too
ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
# How text begins that spells a chat or tools, and is not itself a prompt or an answer
SPELT_CHAT = r"""\s*\[\s*\{\s*['"](role|from|content|value)['"]"""
SPELT_ANSWER = rf"""(?s){SPELT_CHAT}.*['"](assistant|gpt)['"]"""
SPELT_TOOLS = r"""[\s\["]*\{"""


def objects(row: Row, column: str, spelt: str) -> list[dict[str, Any]]:
    """A cell's objects, which it may spell as JSON, together or one by one. Empty if it holds anything else."""

    def parsed(value: Any, start: str) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) and re.match(start, value) else value
        except (ValueError, RecursionError) as error:
            raise row.error(f"{value[:40]!r} is not valid JSON ({error}); from Python, use json.dumps") from error

    value = parsed(row.get(column), spelt)
    items = [parsed(item, r"\s*\{") for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        return []
    return without_nulls(items) if row.padded else items


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def tools_in(row: Row) -> list[dict[str, Any]] | None:
    tools = objects(row, next((column for column in row if column.lower() == "tools"), "tools"), SPELT_TOOLS)
    return tools if any(tool.keys() & {"name", "function", "type"} for tool in tools) else None


def role_of(message: Message) -> str | None:
    return ROLES.get(str(message.get("role", message.get("from"))).lower(), message.get("role"))


def plain_message(message: Message, row: Row) -> Message:
    if not (role := role_of(message)):
        raise row.error(f"a message is from {message['from']!r}, which is none of {', '.join(ROLES)}")
    message = {"content" if key == "value" else key: value for key, value in message.items() if key != "from"}
    if isinstance(parts := message.get("content"), list):
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
        for part, text in zip(parts, texts, strict=True):
            if not isinstance(text, str):
                raise row.error(f"a message has a part that is not text, and the model reads only text: {part!r:.60}")
        message["content"] = "\n".join(texts)
    return message | {"role": role}


def tidy_prompts(rows: list[Row], column: str, config: Config) -> None:
    """Give each row's `prompt` the plain form, and move a last message that is a whole answer to `completion`.

    `column` is the file's own name for the prompt.
    """
    is_whole, ended = column.lower() in WHOLE_CHATS, []
    for row in rows:
        messages = objects(row, "prompt", SPELT_CHAT)
        if not messages or not all(message.keys() & {"role", "from"} for message in messages):
            continue
        chat = row["prompt"] = [plain_message(message, row) for message in messages]
        if is_whole and chat[0]["role"] != "system" and (system := row.text("system", required=False)):
            chat.insert(0, {"role": "system", "content": system})
        is_continued = row.get("completion") not in (None, "", chat[-1].get("content"), chat[-1:])
        if chat[-1]["role"] == "assistant" and (is_whole or not is_continued):
            ended.append(row)
    if config.last_message == "auto" and not is_whole:
        is_one_opening = len(ended) > 1 and agreed([row["prompt"][-1] for row in ended])
        if len(ended) > len(rows) / 2 and not is_one_opening:
            raise UserError(
                f"{len(ended)} of {len(rows)} chats end in an assistant's message, the first at {ended[0].source}."
                " If those are right answers, give --last-message answer."
                " If the model is to see them, give --last-message prompt"
            )
    elif ended and config.last_message != "prompt":
        say(f"the last message of {len(ended)} of {len(rows)} chats is taken as the right answer (--last-message)")
        for row in ended:
            row["prompt"], row["completion"] = row["prompt"][:-1], row.get("completion") or row["prompt"][-1:]


def tidy_completions(rows: list[Row], config: Config) -> None:
    """A `completion` that is a chat becomes its text. Any other list of objects may be an answer in JSON."""
    for row in rows:
        messages = objects(row, "completion", SPELT_ANSWER)
        if not any(role_of(m) == "assistant" and m.keys() & {"content", "value", "tool_calls"} for m in messages):
            continue
        if len(messages) == 1 and not messages[0].get("tool_calls"):
            row["completion"] = plain_message(messages[0], row).get("content")
        elif config.warm_start:
            raise row.error("a warm start teaches one assistant's message of text, not several turns or a tool call")


def agreed(values: list[Any]) -> Any:
    """The one value that all have, or None."""
    return values[0] if all(value == values[0] for value in values) else None


def shared_turns(chats: list[list[Message]]) -> tuple[list[Message], list[Message]]:
    """What all chats have before their last user's message, or else their one system message; and what after it."""
    places = [max((n for n, m in enumerate(chat) if m["role"] == "user"), default=len(chat)) for chat in chats]
    before = agreed([chat[:place] for chat, place in zip(chats, places, strict=True)])
    after = agreed([chat[place + 1 :] for chat, place in zip(chats, places, strict=True)])
    system = agreed([[message for message in chat if message["role"] == "system"] for chat in chats])
    return before or system or [], after or []


def with_placeholders(chat: list[Message]) -> list[Message]:
    """A chat of the same form, with none of its text."""
    roles = [message["role"] for message in chat]
    turns = [("system", "THE SYSTEM MESSAGE OF TRAINING")] if roles[0] == "system" else []
    if roles.count("user") > 1:
        turns += [("user", "ANY EARLIER TURNS, AS IN TRAINING"), ("assistant", "THEIR ANSWERS")]
    turns += [("user", "YOUR MESSAGE, WORDED AS IN TRAINING")]
    if roles[-1] == "assistant":
        turns += [("assistant", "THE LAST MESSAGE OF THE TRAINING PROMPTS")]
    return [{"role": role, "content": text} for role, text in turns]
