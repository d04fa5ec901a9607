"""A text-to-SQL data set that needs no download: schemas.yaml crossed with questions.yaml and slow.yaml."""

from itertools import cycle, repeat
from pathlib import Path
from random import Random
from typing import Any

from .databases import load_schemas, write_database
from .questions import draw_rows, load_kinds

MIX = {"easy": 0.15, "medium": 0.35, "hard": 0.50}
QUESTIONS_PER_SCHEMA = {"train": 200, "test": 100}
SLOW_PER_SCHEMA = {"train": 24, "test": 54}


def generate(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Write `folder/<db_id>/<db_id>.sqlite` and `twin.sqlite` beside it, and return the rows of each split.

    A row holds db_id, question, query (the reference), constraints and kind. The twin has the same schema and other
    rows, so a memorised answer fails on it. The held-out splits, "test" and "slow", share no schema and no wording with
    "train".
    """
    rng, levels, slow_kinds = Random(0), load_kinds(), load_kinds("slow.yaml")
    splits: dict[str, list[dict[str, Any]]] = {"train": [], "test": [], "slow": []}
    for schema in (schemas := load_schemas(rng)):
        home = folder / schema.db_id
        home.mkdir()
        write_database(home / f"{schema.db_id}.sqlite", schema, rng, twin=False)
        write_database(home / "twin.sqlite", schema, rng, twin=True)
        for level, share in MIX.items():
            at_random = map(rng.choice, repeat(list(levels[level].items())))
            splits[schema.split] += draw_rows(schema, at_random, round(share * QUESTIONS_PER_SCHEMA[schema.split]), rng)
    for rows in splits.values():
        rng.shuffle(rows)
    for schema in schemas:
        rows = draw_rows(schema, cycle(slow_kinds.items()), SLOW_PER_SCHEMA[schema.split], rng)
        splits["train" if schema.split == "train" else "slow"] += rows
    return splits
