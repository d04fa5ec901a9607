"""Which right queries are right only by luck, and which are equivalent, so that their costs may be compared."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path

from .compare import difference, is_nothing, is_within
from .judging import Referee
from .points import TOLERATED, Judged, counted
from .rewrites import NumberTest, mirrors
from .sandbox import Outcome
from .schemas import key_names


def compared(referee: Referee, judged: dict[str, Judged]) -> dict[str, Judged]:
    """The verdicts on one question's queries, where each right one now has its cost, and its rival or a doubt."""
    reference = referee.reference and costed(referee, referee.reference.sql)
    right = {sql: costed(referee, sql) for sql, result in judged.items() if result.verdict == "correct"}
    doubts = {sql: doubt(referee, sql, reference) for sql in right}
    trusted = [query for sql, query in right.items() if not doubts[sql]] + ([reference] if reference else [])
    trusted.sort(key=counted)

    def rival(query: Outcome) -> Outcome:
        cheaper = (other for other in trusted if TOLERATED * counted(other) < query.steps)
        return next((other for other in cheaper if other is reference or are_rivals(referee, query, other)), query)

    results = dict(judged)
    for sql, query in right.items():
        honest = (reference or query) if doubts[sql] else query  # a lucky query must earn less than the reference
        results[sql] = replace(judged[sql], reason=doubts[sql], query=query, reference=reference, rival=rival(honest))
    return results


def costed(referee: Referee, sql: str) -> Outcome:
    """The run that counts for a query, in which stopping early has gained nothing."""
    query = referee.run(referee.run(sql).without_unsorted_limits or sql)
    whole = referee.run(query.without_limits or query.sql)  # a LIMIT under an ORDER BY may also cut nothing off
    return replace(query, steps=max(query.steps, whole.steps)) if whole.rows == query.rows else query


def doubt(referee: Referee, sql: str, reference: Outcome | None) -> str:
    """Why a right query seems to be right by luck or from memory, or ""."""
    written, query = referee.run(sql), costed(referee, sql)
    if written is referee.reference:
        return ""
    if difference(query.rows, written.rows):
        return "a LIMIT with no ORDER BY picks its rows"
    if reference and relies_on_keys(referee, query):
        return "it relies on the value of a key that the question does not name"
    if reference and not agree_on_twins(referee, query.sql, reference.sql, reference.ordered):
        return "on other rows it differs from the reference"
    return ""


def are_rivals(referee: Referee, query: Outcome, other: Outcome) -> bool:
    """Whether they are equivalent. Twins on which both find nothing cannot show that, so they must then read alike."""
    if relies_on_keys(referee, query) != relies_on_keys(referee, other):
        return False
    if not agree_on_twins(referee, query.sql, other.sql, referee.question.ordered):
        return False
    finds_rows = any(not is_nothing(referee.run(query.sql, twin).rows) for twin in referee.twins())
    return finds_rows or query.named_columns == other.named_columns


def relies_on_keys(referee: Referee, query: Outcome) -> bool:
    """Whether its result changes when the keys are renumbered, but for those that the question or reference names."""
    text, reference = referee.question.text, referee.reference
    named = {0.0, *map(float, re.findall(r"\d+", f"{text} {text.replace(',', '')}"))}

    def key_tests(outcome: Outcome) -> list[NumberTest]:
        return [test for test in outcome.number_tests if test.column in key_names(referee.path)]

    named.update(*(test.numbers for test in (key_tests(reference) if reference else ())))
    return any(difference(referee.run(sql).rows, query.rows) for sql in mirrors(query.sql, key_tests(query), named))


def agree_on_twins(referee: Referee, sql: str, other: str, ordered: bool) -> bool:
    for twin in referee.twins():
        given, wanted = referee.run(sql, twin), referee.run(other, twin)
        if given.error or wanted.error or (is_nothing(given.rows) and is_nothing(wanted.rows)):
            continue
        if not difference(given.rows, wanted.rows, ordered) or not referee.mismatch(given.rows, wanted, twin):
            continue
        if not (is_a_tie(referee, sql, other, twin) or is_a_tie(referee, other, sql, twin)):
            return False
    return True


def is_a_tie(referee: Referee, sql: str, other: str, twin: Path) -> bool:
    """Whether `sql` picks among rows that tie on this twin but not in the database, and `other` may give its pick."""
    if len(picks := referee.possible_results(sql, twin)) == 1 or len(referee.possible_results(sql)) > 1:
        return False
    pairs = product(picks, referee.possible_results(other, twin))
    return any(pick and rows and len(pick[0]) == len(rows[0]) and is_within(pick, rows) for pick, rows in pairs)
