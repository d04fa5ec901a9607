"""A text-to-SQL data set that needs no download: schemas.yaml crossed with questions.yaml."""

from pathlib import Path
from random import Random
from typing import Any

from .databases import load_schemas, write_database
from .questions import draw_questions, load_kinds

QUESTIONS_PER_SCHEMA = {"train": 200, "test": 100}


def generate(folder: Path, seed: int = 0) -> dict[str, list[dict[str, Any]]]:
    """Write `folder/<db_id>/<db_id>.sqlite` and `twin.sqlite` beside it, and return the "train" and "test" rows.

    A row holds db_id, question, query (the reference), constraints and kind. The twin has the same schema and other
    rows, so a memorised answer fails on it. The splits share no schema and no wording.
    """
    rng = Random(seed)
    kinds = load_kinds()
    splits: dict[str, list[dict[str, Any]]] = {split: [] for split in QUESTIONS_PER_SCHEMA}
    for schema in load_schemas(rng):
        home = folder / schema.db_id
        home.mkdir(parents=True, exist_ok=True)
        write_database(home / f"{schema.db_id}.sqlite", schema, rng, twin=False)
        write_database(home / "twin.sqlite", schema, rng, twin=True)
        splits[schema.split] += draw_questions(schema, kinds, QUESTIONS_PER_SCHEMA[schema.split], rng)
    for rows in splits.values():
        rng.shuffle(rows)
    return splits
