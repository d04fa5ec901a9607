"""report.html: one file that needs no network, made from what is in one or more run folders."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain, groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from ..backend.files import read_lines, write_atomically
from ..errors import read_json, read_text
from .pooling import Pools, comparisons, legend, pooled
from .tables import headline, is_logarithm, sections, table

EXAMPLES = 5  # of each kind of changed row
SMOOTHING = 10  # steps in a running mean
PLOTTED = ("reward", "accuracy", "eval_accuracy", "flat_share", "entropy", "kl", "completion_length", "grad_norm")

Lines = list[dict[str, Any]]
History = dict[str, dict[int, float]]  # metric -> step -> value


def write_report(folders: list[Path], path: Path) -> Path:
    """One run in detail, or several pooled over their seeds."""
    page = about_run(folders[0]) if len(folders) == 1 else about_pools(pooled(folders))
    histories = {name: history for name, runs in page["curves"].items() if (history := mean_history(runs))}
    png = base64.b64encode(plot(histories)).decode() if histories and find_spec("matplotlib") else None
    template = jinja2.Template(read_text(Path(__file__).with_suffix(".html")), autoescape=True)
    write_atomically(path, template.render(page, trained=bool(histories), plot=png, smoothing=SMOOTHING))
    return path


def about_run(folder: Path) -> dict[str, Any]:
    title, figures, parts = folder.resolve().name, folder / "eval.json", []
    for name, split in sections(read_json(figures) if figures.exists() else {"splits": {}}).items():
        parts.append(split | {"name": name, "headlines": [headline(name, split)], "table": table(split)})
    examples = {"changed": changed_rows(folder), "groups": some_groups(folder)}
    return {"title": title, "sections": parts, "curves": {title: [folder]}, **examples}


def about_pools(pools: Pools) -> dict[str, Any]:
    parts = [{"name": name, "headlines": notes, "table": rows} for rows, (name, *notes) in comparisons(pools).values()]
    curves = {}
    for name, pool in pools.items():
        curves[name] = [run.folder for run in pool]
    return {"title": " and ".join(pools), "notes": legend(pools), "sections": parts, "curves": curves}


def mean_history(folders: list[Path]) -> History:
    """Each metric at each step that all these runs took, averaged over the runs that have it."""
    history: History = defaultdict(dict)
    for lines in zip(*(read_lines(folder / "metrics.jsonl") for folder in folders), strict=False):
        for name in dict.fromkeys(chain(*lines)):
            if values := [line[name] for line in lines if line.get(name) is not None]:
                history[name][lines[0]["step"]] = fmean(values)
    return history


def changed_rows(folder: Path) -> dict[str, Lines]:
    def standing(answer: dict[str, Any]) -> float:
        is_graded = answer["verdict"] and answer.get("graded", True)
        return answer["verdict"] == "correct" if is_graded else answer["reward"] or 0.0

    def shift(row: dict[str, Any]) -> float:
        """Of such a metric as the logarithm of a right query's slowdown."""
        names = filter(is_logarithm, row["before"].keys() & row["after"].keys())
        return sum(row["after"][name] - row["before"][name] for name in names)

    rows = [row for row in read_lines(folder / "answers.jsonl") if "after" in row]
    by_shift = sorted((row for row in rows if abs(shift(row)) >= math.log(2)), key=shift)
    return {
        "Cheaper than before": [row for row in by_shift if shift(row) < 0][:EXAMPLES],
        "Dearer than before": [row for row in reversed(by_shift) if shift(row) > 0][:EXAMPLES],
        "Fixed": [row for row in rows if standing(row["after"]) > standing(row["before"])][:EXAMPLES],
        "Broken": [row for row in rows if standing(row["after"]) < standing(row["before"])][:EXAMPLES],
    }


def some_groups(folder: Path) -> list[Lines]:
    """The first, middle and last group that taught something; failing that, flat ones."""

    def groups() -> Iterator[Lines]:  # the log may be larger than memory, so it is read twice
        samples = read_lines(folder / "samples.jsonl")
        return (list(group) for _, group in groupby(samples, key=lambda line: (line["step"], line["group"])))

    taught = [any(line["advantage"] for line in group) for group in groups()]
    places = [place for place, did in enumerate(taught) if did] or range(len(taught))
    chosen = {places[0], places[len(places) // 2], places[-1]} if places else set()
    return [group for place, group in enumerate(groups()) if place in chosen]


def plot(histories: dict[str, History]) -> bytes:
    """The curves as a PNG, with a panel for each metric and a line for each run."""
    from matplotlib.figure import Figure

    logged = dict.fromkeys(chain(*histories.values()))
    names = [name for name in PLOTTED if name in logged]
    names += [name for name in logged if name.endswith("_rate") and not name.startswith("eval_")]
    height = math.ceil(len(names) / 3)
    figure = Figure(figsize=(11, 2.6 * height), layout="constrained")
    for place, name in enumerate(names, start=1):
        axes = figure.add_subplot(height, 3, place, title=name, xlabel="step")
        window = 1 if name in ("eval_accuracy", "learning_rate") else SMOOTHING
        for r, (run, history) in enumerate(histories.items()):
            curve = history.get(name, {})
            steps, values = list(curve), list(curve.values())
            smooth = [fmean(values[max(0, n + 1 - window) : n + 1]) for n in range(len(values))]
            axes.plot(steps, values, color=f"C{r}", alpha=0.25)
            axes.plot(steps, smooth, color=f"C{r}", label=run.replace("$", r"\$"))  # a bare $ would begin a formula
    if len(histories) > 1:
        figure.axes[0].legend(fontsize=8, frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
