"""What a user is told: messages, the errors that end a command with one, and reading a file so that it raises one."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """Something the user can put right. The message names the file, the row or the flag."""


class RewardError(UserError):
    """A reward failed. The weights are as the last step left them, so the run can be saved."""


class Diverged(UserError):
    """The gradient is not finite. A resume would take the same step, and so end the same way."""


def printable(text: object) -> str:
    """The text with its control characters escaped, so that a model's or a file's text cannot steer a terminal."""
    return re.sub(r"[\0-\10\13-\37\177-\237\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def say(message: str) -> None:
    with suppress(OSError):  # whoever was reading has gone
        tqdm.write(printable(message), file=sys.stderr)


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
