"""What a user is told: messages, the errors that end a command with one, and reading a file so that it raises one."""

import difflib
import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from tqdm import tqdm


class UserError(Exception):
    """Something the user can put right. The message names the file, the row or the flag."""


class RewardError(UserError):
    """A reward failed. The weights are as the last step left them, so the run can be saved."""


class Diverged(UserError):
    """The gradient is not finite. A resume would take the same step, and so end the same way."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error class for it. A CPU and MPS raise a plain RuntimeError."""
    said = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    by_class = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_class or (isinstance(error, RuntimeError) and said is not None)


def printable(text: object) -> str:
    """The text with its control characters spelt out, so that a model's or a file's text cannot steer a terminal."""
    return re.sub(r"[\0-\10\13-\37\177-\237\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def say(message: str) -> None:
    with suppress(OSError):  # whoever was reading has gone
        tqdm.write(printable(message), file=sys.stderr)


def unknown(what: str, name: object, known: Iterable[str], meant: str | None = None) -> UserError:
    """An error that suggests what was `meant`, or the nearest known name, or lists them all."""
    known = list(known)
    nearest = [meant] if meant else difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(known) or '(there are none)'}"
    return UserError(f"unknown {what} {name!r}; {hint}")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


class StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return node


def parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.load(text, StrictLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
