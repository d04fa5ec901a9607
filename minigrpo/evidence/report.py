"""report.html: one file that needs no network, made from what is in one or more run folders."""

import base64
import io
import math
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from ..backend.files import read_lines, write_atomically
from ..errors import read_json
from .pooling import comparisons, legend, pooled
from .tables import headline, is_logarithm, sections, table

EXAMPLES = 5  # of each kind of changed row
SMOOTHING = 10  # steps in a running mean
FLAT = ("flat_share", "flat_right_share", "flat_wrong_share", "flat_other_share")

Lines = list[dict[str, Any]]


def write_report(folders: list[Path], path: Path) -> Path:
    """One run in detail, or several pooled over their seeds."""
    parts: list[dict[str, Any]]
    if len(folders) > 1:
        pools = pooled(folders)
        title, notes = " and ".join(pools), legend(pools)
        histories = {name: mean_history([run.folder for run in pool]) for name, pool in pools.items()}
        parts = [
            {"name": sentences[0], "headlines": [(text, {}) for text in sentences[1:]], "table": rows}
            for rows, sentences in comparisons(pools).values()
        ]
    else:
        (folder,), notes = folders, []
        title, figures = folder.resolve().name, folder / "eval.json"
        histories = {title: mean_history(folders)}
        parts = [
            {"name": name, "headlines": [(headline(name, part), part.get("change", {}))], "table": table(part)}
            | {"constant": part.get("constant_answer")}
            for name, part in (sections(read_json(figures)) if figures.exists() else {}).items()
        ]
    histories = {name: history for name, history in histories.items() if history}
    jinja = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = jinja.get_template("report.html").render(
        title=title,
        notes=notes,
        sections=parts,
        trained=bool(histories),
        plot=base64.b64encode(plot(histories)).decode() if histories and find_spec("matplotlib") else None,
        smoothing=SMOOTHING,
        changed=changed_rows(folders[0]) if len(folders) == 1 else {},
        groups=some_groups(folders[0]) if len(folders) == 1 else [],
    )
    write_atomically(path, page)
    return path


def mean_history(folders: list[Path]) -> Lines:
    """Each step's metrics, averaged over the runs that have them."""
    history = []
    for lines in zip(*(read_lines(folder / "metrics.jsonl") for folder in folders), strict=False):
        values = {key: [line[key] for line in lines if line.get(key) is not None] for line in lines for key in line}
        history.append({key: fmean(some) if some else None for key, some in values.items()})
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


def plot(histories: dict[str, Lines]) -> bytes:
    """The curves as a PNG."""
    from matplotlib.figure import Figure

    keys = list(dict.fromkeys(key for history in histories.values() for line in history for key in line))
    rates = [key for key in keys if key.endswith("_rate") and not key.startswith(("eval_", "learning_"))]
    shares = [*rates, "accuracy"] if rates else [key for key in keys if key.startswith("verdict/")] or ["cut_off_share"]
    panels = {
        "reward": ["reward"],
        "share of completions": shares + ["eval_accuracy"] * ("eval_accuracy" in keys),
        "share of groups that are flat": [key for key in FLAT if key in keys],
        "entropy, nats a token": ["entropy"],
        "KL from the reference": ["kl"],
        "completion length, tokens": ["completion_length"],
        "learning rate": ["learning_rate"],
        "gradient norm": ["grad_norm"],
    }
    figure = Figure(figsize=(11, 11), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(4, 2).flat, panels.items(), strict=True):
        for r, (run, history) in enumerate(histories.items()):
            for n, name in enumerate(names):
                points = [(line["step"], line.get(name, 0 if "verdict/" in name else None)) for line in history]
                steps, values = [s for s, v in points if v is not None], [v for _, v in points if v is not None]
                window = 1 if name.startswith(("eval_", "learning_")) else SMOOTHING
                smooth = [fmean(values[max(0, i + 1 - window) : i + 1]) for i in range(len(values))]
                if len(names) == 1:
                    axes.plot(steps, values, color=f"C{r}", alpha=0.25)
                    axes.plot(steps, smooth, color=f"C{r}", label=run.replace("$", r"\$"))
                else:
                    label = name.removeprefix("verdict/").replace("$", r"\$") if r == 0 else None
                    axes.plot(steps, smooth, color=f"C{n}", linestyle=["-", "--", ":"][r % 3], label=label)
        styles = " (solid, dashed, dotted: the runs in order)" * (len(names) > 1 and len(histories) > 1)
        axes.set(title=title + styles, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        if len(names) > 1 or len(histories) > 1:
            axes.legend(fontsize=8, frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
