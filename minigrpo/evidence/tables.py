"""The figures of eval.json, as sentences and tables."""

import math
from itertools import chain
from typing import Any

from ..errors import printable
from .stats import verdict_of

SIDES = ("before", "warm", "after")
RETRY = "with_retry_accuracy"


def is_share(name: str) -> bool:
    return name.endswith(("accuracy", "_rate", "_share")) or "pass@" in name


def is_logarithm(name: str) -> bool:
    """Such a metric's mean is shown as a geometric mean, and its change as a factor."""
    return name.startswith("ln_")


def title(name: str) -> str:
    return f"geometric mean {name.removeprefix('ln_')}" if is_logarithm(name) else name


def number(name: str, value: float | None) -> str:
    """Shares as percentages, anything else to three or four figures."""
    if value is None:
        return "-"
    if is_logarithm(name):
        return f"{math.exp(value):.3g}"
    return f"{value:.1%}" if is_share(name) else f"{value:.4g}"


def signed(measure: str, difference: float, bounds: tuple[float, float] | None) -> str:
    form = "+.1%" if measure == "accuracy" else "+.4g"
    return f"{difference:{form}} [{bounds[0]:{form}}, {bounds[1]:{form}}]" if bounds else f"{difference:{form}}"


def sections(results: dict[str, Any]) -> dict[str, Any]:
    return results["splits"] | ({"general ability": results["general"]} if "general" in results else {})


def headline(name: str, split: dict[str, Any], public: bool = False) -> str:
    """One split's result in a sentence. If `public`, it names no row and no cause, since those may quote the data."""
    rows = f"{split['rows']} rows"
    if causes := ", ".join(f"{count} because {cause}" for cause, count in split["left_out"].items()):
        rows += f" (left out: {sum(split['left_out'].values()) if public else causes})"
    if not split["rows"]:
        return f"{name}: {rows}"
    if seen := split.get("trained_on"):
        rows += f" (NOT HELD OUT: {len(seen)} of them are training rows{'' if public else f', such as {seen[0]}'})"
    measure = "accuracy" if "accuracy" in split["before"] else "reward"
    figures = " -> ".join(number(measure, split[side].get(measure)) for side in SIDES if side in split)
    text = f"{name}: {measure} {figures} on {rows}"
    if "warm" in split:
        text += f". The warm start: {verdict(split['warm_change'])}. GRPO: {verdict(split['grpo_change'])}"
    elif "change" in split:
        text += f": {verdict(split['change'])}"
    both = split.get("both_correct", {})
    for metric, bounds in both.get("change", {}).items():
        path = " -> ".join(number(metric, both[side][metric]) for side in ("before", "after"))
        factor, low, high = (number(metric, bound) for bound in bounds)
        text += f". On the {both['rows']} rows that both get right, {title(metric)} {path}: x {factor} [{low}, {high}]"
    return text


def verdict(change: dict[str, Any]) -> str:
    word = "WORSE, a significant drop" if change["verdict"] == "worse" else change["verdict"]
    bounds = change["interval"]
    if bounds and verdict_of(*bounds) != change["verdict"]:  # in an earlier release's file, two tests gave these
        bounds = None
    counts = f"{change['fixed']} fixed, {change['broken']} broken, p = {change['p']:.2g}"
    return f"{word}. {signed(change['measure'], change['difference'], bounds)}; {counts}"


def table(split: dict[str, Any]) -> list[list[str]]:
    """One split, as a header and a row for each measure."""
    columns: dict[str, dict[str, str]] = {}
    for side in filter(split.get, (*SIDES, "constant")):
        heading = {"constant": "best constant", "before": "before" if "after" in split else "model"}.get(side, side)
        cells = columns[heading] = {name: number(name, value) for name, value in split[side].items()}
        for name, (low, high) in split["intervals"].get(side, {}).items():
            cells[name] += f" [{number(name, low)}, {number(name, high)}]"
        for name, value in split.get("both_correct", {}).get(side, {}).items():
            cells[f"{name} where both are right"] = number(name, value)
        if side == "after" and "kl" in split:
            cells["KL from the base model"] = number("kl", split["kl"])
    rows = [["", *columns]]
    for name in dict.fromkeys(chain(*columns.values())):
        rows.append([title(name), *(cells.get(name, "-") for cells in columns.values())])
    return rows


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_text(results: dict[str, Any]) -> str:
    blocks = (f"{headline(name, split)}\n{aligned(table(split))}" for name, split in sections(results).items())
    return printable("\n\n".join(blocks))
