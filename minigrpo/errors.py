"""The errors that end a command with one message and no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message names the file, the row or the flag."""


class RewardError(UserError):
    """A reward failed. The weights are as the last step left them, so the run can be saved."""


def unknown(what: str, name: object, known: Iterable[str]) -> UserError:
    """An error that suggests the nearest known name, or lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(known) or '(there are none)'}"
    return UserError(f"unknown {what} {name!r}; {hint}")
