"""Splits rows so that a held-out one is no training row in disguise."""

import random
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..errors import say
from .data import Row

# The digits and punctuation that say which calculation a text means. Symbols such as + and ^ are never dropped.
ARITHMETIC = re.compile(
    r"""
      \d+ | % | !=                          # a run of digits, or an operator
    | (?<!\*) \* (?!\*)                     # a product, but not Markdown's **bold**
    | (?<![a-z]{2}) / | / (?![a-z]{2})      # a division, but not the slash of "and/or"
    | (?<![^\W\d]) \. (?=\d)                # a decimal point, but not the point of "No.5"
    | (?<![\w-]) - (?=\.?\w)                # a minus sign, but not the hyphen of "top-5"
    | (?<=[\d)]) \s* - (?=\s*[-\d(])        # a subtraction
    | \) (?=\s*[*/^]) | (?<=[-*/^]) \s* \(  # a bracket that may change the order of operations
    """,
    re.VERBOSE,
)


@cache
def is_significant(character: str) -> bool:
    """False for punctuation, spacing and control characters, in any script."""
    return unicodedata.category(character)[0] not in "PZC" and character != "`"


def bare(value: object) -> str:
    """The same whatever the letter case, the spacing and the punctuation, except where those are arithmetic."""
    if isinstance(value, list | dict):  # a chat, whose line breaks `str` would spell out
        return "|".join(map(bare, value.values() if isinstance(value, dict) else value))
    text = unicodedata.normalize("NFKC", str(value)).casefold()
    arithmetic = [part.strip() for part in ARITHMETIC.findall(text)]
    return " ".join(["".join(filter(is_significant, text)) or text, *arithmetic])


def marks(rows: list[Row], texts: Sequence[str], answers: Sequence[str], within: str) -> list[list[object]]:
    """For each row, what makes another one alike: its text or its answer, beside the same value in `within`."""
    own = [bare([row[column] for column in texts if row.get(column)][:1]) for row in rows]
    if len(set(own)) < 2:  # so other columns tell the rows apart
        own = list(map(bare, rows))
    found = ([text, *((bare(row[c]),) for c in answers if row.get(c))] for row, text in zip(rows, own, strict=True))
    return [[(bare(row.get(within)), mark) for mark in some] for row, some in zip(rows, found, strict=True)]


def families(alike: list[list[object]]) -> list[int]:
    """For each row, the first that a chain of shared marks leads to."""
    leader = list(range(len(alike)))
    first: dict[object, int] = {}

    def find(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    for row, some in enumerate(alike):
        for mark in some:
            earlier, later = sorted((find(row), find(first.setdefault(mark, row))))
            leader[later] = earlier
    return list(map(find, range(len(alike))))


def hold_out(rows: list[Row], column: str, alike: list[list[object]], share: float, seed: int) -> dict[str, list[Row]]:
    """Hold out a share of the values in `column` if it has several, else of the families. One is left to train on."""
    keys: list[Any] = [str(row.get(column)).strip().lower() for row in rows]
    if len(set(keys)) < 2:
        keys = families(alike)
    distinct = sorted(set(keys))
    count = min(max(round(share * len(distinct)), share > 0), len(distinct) - 1)
    held = set(random.Random(seed).sample(distinct, count))
    return {
        "train": [row for row, key in zip(rows, keys, strict=True) if key not in held],
        "test": [row for row, key in zip(rows, keys, strict=True) if key in held],
    }


def warn_of_copies(train: list[Row], test: list[Row], alike: list[list[object]]) -> None:
    """`alike` is for the training rows, and then the test rows."""
    trained = {mark for some in alike[: len(train)] for mark in some}
    if copies := [row for row, some in zip(test, alike[len(train) :], strict=True) if trained.intersection(some)]:
        say(
            f"warning: {len(copies)} of {len(test)} held-out rows have a training row's text or reference, but for"
            f" letter case, spacing and punctuation. The first is {copies[0].source}."
        )
