"""A text-to-SQL data set that needs no download: schemas.yaml crossed with questions.yaml and slow.yaml."""

from pathlib import Path
from random import Random
from typing import Any

from .databases import load_schemas, write_database
from .questions import draw_in_turn, draw_questions, load_kinds

QUESTIONS_PER_SCHEMA = {"train": 200, "test": 100}
SLOW_PER_SCHEMA = {"train": 24, "test": 54}


def generate(folder: Path, seed: int = 0, slow_kinds: bool = True) -> dict[str, list[dict[str, Any]]]:
    """Write `folder/<db_id>/<db_id>.sqlite` and `twin.sqlite` beside it, and return the rows of each split.

    A row holds db_id, question, query (the reference), constraints and kind. The twin has the same schema and other
    rows, so a memorised answer fails on it. The held-out splits, "test" and "slow", share no schema and no wording with
    "train". The `slow_kinds` add rows, and change no other.
    """
    rng = Random(seed)
    kinds = load_kinds()
    splits: dict[str, list[dict[str, Any]]] = {split: [] for split in QUESTIONS_PER_SCHEMA}
    for schema in (schemas := load_schemas(rng)):
        home = folder / schema.db_id
        home.mkdir(parents=True, exist_ok=True)
        write_database(home / f"{schema.db_id}.sqlite", schema, rng, twin=False)
        write_database(home / "twin.sqlite", schema, rng, twin=True)
        splits[schema.split] += draw_questions(schema, kinds, QUESTIONS_PER_SCHEMA[schema.split], rng)
    for rows in splits.values():
        rng.shuffle(rows)
    if slow_kinds:
        kinds, splits["slow"] = load_kinds("slow.yaml"), []
        for schema in schemas:
            rows = draw_in_turn(schema, kinds, SLOW_PER_SCHEMA[schema.split], rng)
            splits["train" if schema.split == "train" else "slow"] += rows
    return splits
