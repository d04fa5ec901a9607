"""Making databases, and scoring queries on them."""

import sqlite3
from contextlib import closing

from minigrpo import Config, load_task
from minigrpo.task.data import Row

COUNT = "SELECT COUNT(*) FROM orders"


def database(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def make_task(db, **options):
    return load_task(Config(task="sql", db=db, answer_opening="", reward=options))


def example(task, **row):
    return task.examples([Row({"question": "?"} | row, "a row")])[0]


def score(task, *completions, **row):
    return task.score([example(task, **row or {"query": COUNT})] * len(completions), list(completions))


def verdicts(task, *completions, **row):
    return [s.verdict for s in score(task, *completions, **row)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
