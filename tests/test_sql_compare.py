"""Seeded properties of the comparison of two results."""

import random

import pytest
from minigrpo.rewards.sql.compare import difference

VALUES = [None, "None", "", 0, 3, "3", 2.5, -1e300, float("inf"), b"3", "é", 2**62, 2**62 + 1]


def results(count=300):
    rng = random.Random(0)
    for _ in range(count):
        width = rng.randint(1, 3)
        yield rng, [tuple(rng.choices(VALUES, k=width)) for _ in range(rng.randint(1, 6))]


def test_a_result_equals_any_shuffle_of_itself_with_rounding_in_its_floats():
    for rng, rows in results():
        noisy = [tuple(v * (1 + rng.uniform(-4e-10, 4e-10)) if v in (3, 2.5) else v for v in row) for row in rows]
        rng.shuffle(noisy)
        assert difference(noisy, rows) == difference(rows, noisy) == ""


def test_any_other_value_row_or_column_is_a_difference():
    for rng, rows in results():
        first, *rest = rows
        other = rng.choice([value for value in VALUES if value != first[0]])
        for changed in ([(other, *first[1:]), *rest], rest, [first, *rows], [(*row, 0) for row in rows]):
            assert difference(changed, rows) and difference(rows, changed), (rows, changed)


def test_in_an_ordered_result_only_equal_rows_may_swap():
    for _, rows in results():
        swapped = [*rows[1:2], rows[0], *rows[2:]]
        assert bool(difference(swapped, rows, ordered=True)) == (swapped[0] != rows[0])


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ([(3,)], [(3.0,)], True),
        ([(1e6,)], [(1e6 + 0.01,)], False),
        ([(10**12,)], [(10**12 + 1,)], False),
        ([(1, 2)], [(2, 1)], False),
        ([(1,), (1,), (2,)], [(1,), (2,), (2,)], False),
    ],
)
def test_numbers_columns_and_repeats(a, b, same):
    assert (not difference(a, b)) == same
