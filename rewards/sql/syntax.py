"""What a query's text shows: whether it is one query, which constraints it breaks, and which values it holds.

sqlglot only judges. It repairs queries that SQLite rejects, so what runs is always the original text.

Double quotes may hold text only where a value belongs: opposite a column in a comparison, in a branch of a CASE, as a
function's later argument, or where the text could be no name. A new constraint is one function and one line in
CONSTRAINTS.
"""

import logging
import re
from collections.abc import Callable
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.errors import ParseError

from minigrpo.task.contract import after_thinking

MAX_CHARACTERS = 20_000
MAX_NODES = 20_000  # the parser backtracks, on some inputs exponentially, and this counts every node that it tries
SQLITE = Dialect.get_or_raise("sqlite")

logging.getLogger("sqlglot").setLevel(logging.ERROR)  # it warns about every completion that is prose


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
    "no_join": ("Do not use JOIN or list several tables in FROM.", lambda tree: bool(tree.find(exp.Join))),
    "no_subquery": ("Do not use a subquery or WITH.", has_subquery),
    "no_select_star": ("Do not use SELECT *.", has_select_star),
}


def extract(completion: str) -> str:
    """What follows any leading <think> section: its single fenced block, what its <answer> tags hold, or all of it."""
    completion = after_thinking(completion)
    tagged = re.split("</?answer>", completion)
    if len(tagged) == 3 and "```" not in completion and not re.match(r"(?i)\s*(select|with)\b", completion):
        return tagged[1].strip()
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


def strictly_quoted(sql: str, tree: Any) -> str:
    """The query with backticks around each "name". SQLite takes a misspelt one in double quotes for text."""
    characters = list(sql)
    for column in tree.find_all(exp.Column) if '"' in sql else ():
        start, end = column.this.meta.get("start", 0), column.this.meta.get("end", 0)
        is_like_a_name = re.fullmatch(r'"(?!now")(?=.*[^\W\d])\w[^"`%]*(?<! )"', sql[start : end + 1])
        if is_like_a_name and not may_be_text(column):
            characters[start] = characters[end] = "`"
    return "".join(characters)


def may_be_text(node: Any) -> bool:
    """Whether it is what something is compared with, a branch of a CASE, or a function's second or later argument."""
    parent, is_first = node.parent, node.arg_key == "this"
    if parent is None or isinstance(parent, exp.Select | exp.Connector | exp.Mul | exp.Div | exp.Add | exp.Sub):
        return False
    if isinstance(parent, exp.Predicate):
        if isinstance(parent.parent, exp.Join):  # a join's only condition compares two columns
            return False
        other = parent.expression if is_first else parent.this
        is_bare_name = isinstance(other, exp.Column) and not other.this.args.get("quoted")
        return is_bare_name if is_first else not isinstance(other, exp.Literal)
    if isinstance(parent, exp.If) and isinstance(parent.parent, exp.Case) and parent.parent.this:
        return True
    if isinstance(parent, exp.Func) and not is_first and node.index != 0:
        return True
    return (isinstance(parent, exp.Coalesce) and not is_first) or may_be_text(parent)


def literals(tree: Any) -> set[Any]:
    """The texts and numbers that are written in a query. A small number counts only if it is selected."""
    values: set[Any] = set()
    for node in tree.find_all(exp.Literal, exp.Column):
        if isinstance(node, exp.Column) and not (node.this.args.get("quoted") and may_be_text(node)):
            continue
        is_selected = isinstance(node.parent, exp.Select | exp.Alias | exp.Tuple) and not node.find_ancestor(exp.Exists)
        if not node.is_number:
            values.add(node.name.strip("%*").casefold())
        elif is_selected or 10 < float(node.name) != 100:
            values.add(float(node.name))
    return values


def selects_constants(tree: Any) -> bool:
    from_data = (exp.Column, exp.Star, exp.AggFunc, exp.Window, exp.Select)
    return isinstance(tree, exp.Select) and not any(column.find(*from_data) for column in tree.selects)


def offers_a_choice(tree: Any) -> bool:
    """Whether the data picks between labels, and so may pick the same one whatever rows there are."""
    labels = {n.name for n in tree.find_all(exp.Literal, exp.Identifier) if n.is_string or n.args.get("quoted")}
    picks = len(labels) > 1 and tree.find(exp.Case, exp.If, exp.In, exp.Or, exp.Values, exp.Union)
    falls_back = any(not node.this.is_string for node in tree.find_all(exp.Coalesce))
    return bool((picks or falls_back) and tree.find(exp.Column, exp.AggFunc, exp.Exists))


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
