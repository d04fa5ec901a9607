"""Which rows of a sorted reference tie, whether or not its sort keys are selected, and on either side of its LIMIT.

The reference runs twice more without its LIMIT, breaking ties by all its columns: once upward and once downward. Rows
that tie come in opposite orders, so a run of ties ends wherever both results have given the same rows so far.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlglot import exp

from .compare import Rows, is_within
from .syntax import parse

FIRST_MARGIN = 20  # rows past the LIMIT; more are fetched only if a tie goes on so far
ROUNDED = "IIF(typeof({0}) = 'real', round({0}, 8), {0})"  # sums that differ only by the order of their terms tie
TIE_BREAKERS = ("row_arrival()", "-row_arrival()", "(row_arrival() + 1) * 62 % 101")  # first, last and scattered
BY_PLACE = re.compile(r"(?i)\b(row_number|lag|lead|ntile|\w+_value)\(|\brows\b")  # windows that tell tied rows apart
MAY_TIE = re.compile(r"(?is)\(\s*(select|with|--|/\*)|\b(over|min|max)\b|\A(?!.*order\s+by).*limit")
SORTED_FOR = (exp.AggFunc, exp.Window, exp.From, exp.Join, exp.CTE)  # an ORDER BY in these can order a list
SETS = (exp.In, exp.From, exp.Join)  # a subquery elsewhere gives only its first row


@dataclass(frozen=True)
class Ties:
    ranks: list[int]  # of each row of the result; rows that tie have the same
    pool: Rows  # the rows that may appear, each with its rank as a last value

    def allow(self, rows: Rows) -> bool:
        return is_within([(*row, rank) for row, rank in zip(rows, self.ranks, strict=True)], self.pool)


def find_ties(reference: str, result: Rows, run: Callable[[str], Rows], max_rows: int) -> Ties | None:
    """None if the reference does not sort, or if its ties cannot be found within the limits."""
    tree = parse(reference)
    skip = tree.args["offset"].expression if tree.args.get("offset") else exp.Literal.number(0)
    if not (tree.args.get("order") and skip.is_int and result):
        return None
    start = max(0, int(skip.to_py()))
    end = start + len(result)
    for length in (end + FIRST_MARGIN, max_rows):
        up, down = (run(tie_broken(tree, len(result[0]), way, length)) for way in ("ASC", "DESC"))
        if not len(up) == len(down) >= end:
            return None
        ranks = rank(up, down)
        if len(up) < length or ranks[end - 1] != ranks[-1]:
            break
    pool: list[tuple[Any, ...]] = []
    for number, places in groupby(range(len(ranks)), ranks.__getitem__):
        if ranks[start] <= number <= ranks[end - 1]:
            ups, downs = zip(*((up[place], down[place]) for place in places), strict=True)
            pool += [(*row, number) for row in (Counter(ups) | Counter(downs)).elements()]
    ties = Ties(ranks[start:end], pool)
    return ties if ties.allow(result) else None  # sqlglot rewrote the query, and could have changed its meaning


def ties_broken(sql: str, at_top: bool) -> list[str]:
    """The query with the ties of its subqueries and windows broken in three ways, and `at_top` its own too."""
    if not at_top and not MAY_TIE.search(sql):  # parsing is slow
        return []
    tree = parse(sql)
    for select in filter(takes_row_of_extreme, list(tree.find_all(exp.Select))):  # the first such row, so shuffle them
        for table in [table for table in select.find_all(exp.Table) if table.parent_select is select]:
            table.replace(exp.select("*").from_(exp.table_(table.this)).limit(-1).subquery(table.alias_or_name))
    for node in list(tree.find_all(exp.Select, exp.Window)):
        if isinstance(node, exp.Window):  # one that has a name is changed where it is defined
            text = sql if node.arg_key == "windows" else node.sql("sqlite")
            matters: Any = BY_PLACE.search(text) and not node.args.get("alias")
        elif node is tree:
            matters = node.args.get("limit") and (at_top or not node.args.get("order"))
        else:
            is_a_value = isinstance(node.parent, exp.Subquery) and not isinstance(node.parent.parent, SETS)
            matters = node.args.get("limit") or node.args.get("order") or is_a_value
        if matters:
            order = node.args.get("order") or exp.Order()
            order.append("expressions", exp.var("TIE_BREAKER"))
            node.set("order", order)
    marked = tree.sql("sqlite", comments=False)
    return [marked.replace("TIE_BREAKER", key) for key in TIE_BREAKERS if "TIE_BREAKER" in marked]


def takes_row_of_extreme(select: Any) -> bool:
    """As in SELECT name, MAX(price), where SQLite takes the name from a row that has that price."""
    columns = [column.unalias() for column in select.expressions]
    grouped = {key.name.lower() for key in select.args["group"].expressions} if select.args.get("group") else set()
    has_bare = any(isinstance(column, exp.Column) and column.name.lower() not in grouped for column in columns)
    return has_bare and any(isinstance(column, exp.Min | exp.Max) for column in columns)


def lists_in_any_order(reference: str) -> bool:
    """Whether it joins values into one text, with no inner ORDER BY to say how."""
    if not re.search(r"(?i)group_concat|string_agg|json_group", reference):
        return False
    return not any(order.find_ancestor(*SORTED_FOR) for order in parse(reference).find_all(exp.Order))


def tie_broken(tree: Any, width: int, way: str, length: int) -> str:
    unlimited = tree.copy()
    for clause in ("limit", "offset"):
        unlimited.set(clause, None)
    for term in unlimited.args["order"].expressions if isinstance(tree, exp.Select) else ():
        key = sorted_by(term.this, tree.selects)
        if any(node.sql_name() in ("SUM", "AVG") for node in key.find_all(exp.AggFunc)):
            term.set("this", exp.maybe_parse(ROUNDED.format(key.sql("sqlite")), dialect="sqlite"))
    breakers = "".join(f", {place} COLLATE BINARY {way}" for place in range(1, width + 1))
    return f"{unlimited.sql('sqlite', copy=False, comments=False)}{breakers} LIMIT {length}"


def sorted_by(key: Any, selected: list[Any]) -> Any:
    """The expression that a sort key stands for, if it is an alias or a column's number."""
    if key.is_int and not any(column.is_star for column in selected):
        return selected[int(key.name) - 1].unalias()
    aliases = {column.alias.lower(): column.this for column in selected if column.alias}
    return aliases.get(key.name.lower(), key) if isinstance(key, exp.Column) and not key.table else key


def rank(up: Rows, down: Rows) -> list[int]:
    """Each place's rank: the first place of its run of ties."""
    ranks: list[int] = []
    balance: Counter[tuple[Any, ...]] = Counter()  # how much more often a row has come in `up` than in `down`
    for place, pair in enumerate(zip(up, down, strict=True)):
        ranks.append(ranks[-1] if balance else place)
        for row, change in zip(pair, (1, -1), strict=True):
            balance[row] += change
            if not balance[row]:
                del balance[row]
    return ranks
