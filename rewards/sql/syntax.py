"""What a query's text shows: whether it is one query, which constraints it breaks, and how it sorts.

sqlglot only judges. It repairs queries that SQLite rejects, so what runs is always the original text.
"""

import logging
import re
from collections.abc import Callable
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.errors import ParseError

MAX_CHARACTERS = 20_000
MAX_NODES = 20_000  # the parser backtracks, on some inputs exponentially, and this counts every node that it tries
SQLITE = Dialect.get_or_raise("sqlite")

logging.getLogger("sqlglot").setLevel(logging.ERROR)  # it warns about every completion that is prose


def has_join(tree: Any) -> bool:
    return tree.find(exp.Join) is not None


def has_subquery(tree: Any) -> bool:
    """A query inside another, WITH included. The two sides of a UNION are not nested."""
    for select in tree.find_all(exp.Select, exp.Values):
        node = select
        while isinstance(node.parent, exp.SetOperation) and node.arg_key in ("this", "expression"):
            node = node.parent
        if node is not tree:
            return True
    return any(node.args.get("field") for node in tree.find_all(exp.In))  # `x IN table`


def has_select_star(tree: Any) -> bool:
    return any(column.is_star for select in tree.find_all(exp.Select) for column in select.expressions)


# name -> how the prompt states it, and the test that a query breaks it
CONSTRAINTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "no_join": ("Do not use JOIN or list several tables in FROM.", has_join),
    "no_subquery": ("Do not use a subquery or WITH.", has_subquery),
    "no_select_star": ("Do not use SELECT *.", has_select_star),
}


def extract(completion: str) -> str:
    """What follows any leading <think> section: its single fenced block, or else all of it."""
    thinking = r"(?s)\A(?:\s*<think>.*?(?:</think>|\Z)|.*?\n</think>)"  # a chat template may have opened it
    completion = re.sub(thinking, "", completion)
    parts = completion.split("```")
    if len(parts) != 3:
        return completion.strip()
    return re.sub(r"\A[ \t]*(?:sql(?:ite3?)?\s|(?!select|with)\w+[ \t]*\r?\n)", "", parts[1], flags=re.I).strip()


def parse(sql: str) -> Any:
    """The syntax tree of exactly one query. Raises ValueError with the reason otherwise."""
    if len(sql) > MAX_CHARACTERS:
        raise ValueError(f"longer than {MAX_CHARACTERS} characters")
    if sql.startswith("```") or "\n```" in sql:
        raise ValueError("the answer must be bare SQL or exactly one closed fenced block")
    try:
        trees = SQLITE.parser(max_nodes=MAX_NODES).parse(SQLITE.tokenize(sql), sql)
    except ParseError as error:
        first = error.errors[0] if error.errors else {}
        cause = "too complex" if "AST nodes" in str(error) else f"near {first.get('highlight', sql)[:40]!r}"
        raise ValueError(f"cannot parse the query: {cause}") from error
    except Exception as error:  # an open quote, deep nesting, or a slip of the parser's on strange text
        raise ValueError("cannot parse the query: check its quotes and brackets") from error
    trees = [tree for tree in trees if tree is not None and not isinstance(tree, exp.Semicolon)]
    if len(trees) != 1:
        raise ValueError(f"{len(trees)} statements, expected one query")
    if not isinstance(trees[0], exp.Select | exp.SetOperation):
        raise ValueError("not a SELECT query")
    return trees[0]


def checks_in(create: str) -> list[str]:
    """Each CHECK (...) of a CREATE TABLE, as it is written, less its comments and line breaks."""
    checks: list[str] = []
    depth, inside = 0, False
    for token in re.findall(r"""(?s)'[^']*'|"[^"]*"|`[^`]*`|\[.*?]|(?:\s|--[^\n]*|/\*.*?\*/)+|\w+|.""", create):
        if token.upper() == "CHECK":
            checks.append("")
            inside = True
        if inside:
            checks[-1] += " " if token[0].isspace() or token[:2] in ("--", "/*") else token
            depth += (token == "(") - (token == ")")
            inside = depth > 0 or token != ")"
    return checks


def sort_columns(tree: Any, names: list[str]) -> list[int]:
    """The result's columns whose order down the rows is part of the answer; `names` are the result's column names.

    None of them without a top-level ORDER BY. The sort keys if they are all selected, so that ties may swap. Else all.
    """
    order = tree.args.get("order")
    places = [place_of(term.this, tree.selects, names) for term in order.expressions] if order else []
    return [place for place in places if place is not None] if None not in places else list(range(len(names)))


def place_of(key: Any, selected: list[Any], names: list[str]) -> int | None:
    """Which column of the result a sort key is, if any."""
    key = (key.this if isinstance(key, exp.Collate) else key).unnest()
    if key.is_int:
        return int(key.name) - 1
    stars = [column for column in selected if column.is_star]
    if isinstance(key, exp.Column):
        by_name = not key.table or any(star.text("table").lower() in ("", key.table.lower()) for star in stars)
        places = [place for place, name in enumerate(names) if name.lower() == key.name.lower()]
        if by_name and len(places) == 1:
            return places[0]
    for place, column in enumerate(selected):
        before = sum(other.is_star for other in selected[:place])
        if before in (0, len(stars)) and same(key, column.unalias().unnest()):
            return place + len(names) - len(selected) if before else place  # after the stars, count from the end
    return None


def same(a: Any, b: Any) -> bool:
    """Equal expressions, but for letter case, quoting, and a table name that only one of them spells out."""
    pairs = zip(a.find_all(exp.Column), b.find_all(exp.Column), strict=False)
    if any(x.table and y.table and x.table.lower() != y.table.lower() for x, y in pairs):
        return False
    bare = [e.transform(lambda n: exp.column(n.name.lower()) if isinstance(n, exp.Column) else n) for e in (a, b)]
    return bool(bare[0] == bare[1])
