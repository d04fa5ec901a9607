"""Fills the templates of questions.yaml and slow.yaml. The header of the first describes the placeholders."""

import re
from calendar import month_name
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import yaml

from .databases import DATES, NAMED, YEARS, Schema

CONSTRAINED = 0.4  # of the questions whose kind has a constrained reference, which makes about 18% of all

Kind = dict[str, Any]  # its templates


def load_kinds(file: str = "questions.yaml") -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name(file).read_text(encoding="utf-8"))


def draw_slots(schema: Schema, rng: Random) -> tuple[dict[str, Any], dict[str, Any]]:
    """Draw a value for every placeholder: what it becomes in SQL, and what it becomes in English."""
    year, month, day = rng.choice(YEARS), rng.randint(1, 12), rng.randrange(len(DATES) - 60)
    values = {"=year": year, "=start": DATES[day], "=end": DATES[day + rng.randint(20, 59)]}
    values |= {"=top": rng.randint(2, 5), "=few": rng.randint(8, 15), "=many": rng.randrange(30, 101, 5)}
    sql: dict[str, Any] = {"=month": f"{year}-{month:02}"}
    english: dict[str, Any] = {"=month": f"{month_name[month]} {year}", "verb": schema.verb}
    english["=iso_month"] = sql["=month"]
    either = rng.choice(["actor", "item"])
    for prefix, table in (schema.tables | {"x": schema.tables[either]}).items():
        sql[prefix], english[prefix] = table.name, table.noun
        sql[f"{prefix}.*"] = ", ".join(column.name for column in table.columns.values())
        for role, column in table.columns.items():
            sql[f"{prefix}.{role}"], english[f"{prefix}.{role}"] = column.name, column.noun
            quarter = len(column.values) // 4
            safe = {"name": slice(NAMED), "category": slice(-1), "number": slice(quarter, -quarter)}
            if role in safe:  # these values match rows in both databases
                values[f"={prefix}.{role}"] = rng.choice(column.values[safe[role]])
    sql["event.x"] = sql[f"event.{either}"]
    return sql | values, english | values


def plural(noun: str) -> str:
    if re.search(r"[^aeiou]y$", noun):
        return noun[:-1] + "ies"
    return noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")


def fill(template: str, slots: dict[str, Any]) -> str:
    """Replace each {placeholder}, and spell an "a" before it and an "s" after it as English wants them."""

    def replace(match: re.Match[str]) -> str:
        article, word, suffix = match[1], str(slots[match[2]]), match[3]
        if article:
            return f"an {word}" if word.startswith((*"aeiou", "hour")) else f"a {word}"
        return plural(word) if suffix else word

    return re.sub(r"(\ba )?\{(.+?)\}(s)?", replace, template)


def draw_row(schema: Schema, name: str, kind: Kind, rng: Random) -> dict[str, Any]:
    """A kind's last wording is for the test schemas."""
    sql, english = draw_slots(schema, rng)
    *seen, unseen = kind["wordings"]
    question = fill(unseen if schema.split == "test" else rng.choice(seen), english)
    query, constraints = kind["query"], []
    if "constrained" in kind and rng.random() < CONSTRAINED:
        constraint, query = rng.choice(list(kind["constrained"].items()))
        constraints = [constraint]
    row: dict[str, Any] = {"db_id": schema.db_id, "question": question, "query": fill(query, sql)}
    row |= {"constraints": constraints, "kind": name}
    return row | ({"slow_query": fill(kind["slow"], sql)} if "slow" in kind else {})


def draw_rows(schema: Schema, kinds: Iterator[tuple[str, Kind]], count: int, rng: Random) -> list[dict[str, Any]]:
    """Draw `count` distinct questions, each from the next of the named `kinds`. A repeated question loses its turn."""
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < count:
        row = draw_row(schema, *next(kinds), rng)
        rows[row["question"]] = row
    return list(rows.values())
