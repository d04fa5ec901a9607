"""Several runs -> one row for each setting, and whether it differs from the first by more than rows and seeds do."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ..backend.files import read_lines
from ..errors import UserError, read_json
from .record import WATCHING, Record, read_record
from .source import short_digest
from .stats import difference_over_seeds, verdict_of
from .tables import number, sections, signed

IGNORED = WATCHING - {"label"} | {"seed", "date", "revision", "eval_data"}
NAME_WIDTH = 36
ADVICE = (
    "A setting is not ranked if its runs had another task, or answered other rows, than the first. Have them all answer"
    " one file, with eval.py RUN_DIR --data FILE; or train them with the same --eval-data, since --seed also decides"
    " which rows of --data are held out."
)


@dataclass
class Run:
    folder: Path
    seed: int | None
    settings: dict[str, str]
    results: dict[str, Any]  # by section
    answers: list[dict[str, Any]]

    def rows(self, section: str) -> list[dict[str, Any]]:
        return [line for line in self.answers if line["split"] == section.removesuffix(" ability")]

    def values(self, section: str, side: str = "after") -> list[float]:
        """For each row, whether it is right; or its reward, if the task has no verdicts."""
        answers = [line.get(side, line["before"]) for line in self.rows(section)]
        if self.measure(section) == "accuracy":
            return [float(answer["verdict"] == "correct") for answer in answers if answer.get("graded", True)]
        return [answer["reward"] or 0.0 for answer in answers]

    def measure(self, section: str) -> str:
        return "accuracy" if "accuracy" in self.results.get(section, {}).get("before", {}) else "reward"

    def listed(self, keys: list[str]) -> str:
        return " ".join(f"{key}={self.settings.get(key, 'default')}" for key in keys)

    def took_same_test(self, other: "Run", section: str) -> bool:
        """Whether both answered the same rows, perhaps in other words, and were measured in the same way."""
        changed = differing([self, other])
        tasks = {Path(run.settings.get("task", "")).name for run in (self, other)}
        if len(tasks) > 1 or "reward.correct" in changed or self.measure(section) != other.measure(section):
            return False
        rewritten = len({run.settings.get("source.reward") for run in (self, other)} - {"unknown", None}) > 1
        if self.measure(section) == "reward" and (rewritten or any(key.startswith("reward.") for key in changed)):
            return False
        ours, theirs = self.rows(section), other.rows(section)
        if [line["prompt"] for line in ours] == [line["prompt"] for line in theirs]:
            return True
        reworded = any(key.startswith(("reward.", "system")) for key in changed) and "inputs" not in changed
        return reworded and [Path(a["source"]).name for a in ours] == [Path(b["source"]).name for b in theirs]


Pools = dict[str, list[Run]]  # by name, the runs that differ only in their seed


def read_run(folder: Path) -> Run:
    if not (folder / "eval.json").is_file():
        raise UserError(f"{folder} has no eval.json; evaluate it alone first")
    results = read_json(folder / "eval.json")
    given = {"model": results["model"]}  # all that is known of a model that was only evaluated
    if (folder / "config.yaml").exists():
        given = recorded(read_record(folder, strict=False))
    settings = {key: spelt(value) for key, value in given.items() if key not in IGNORED and value not in (None, [], {})}
    return Run(folder, given.get("seed"), settings, sections(results), list(read_lines(folder / "answers.jsonl")))


def recorded(record: Record) -> dict[str, Any]:
    """All that is known to have decided a run's results: its settings, the steps it took, its inputs and its code."""
    given = dict(record.settings)
    for name in ("reward", "options"):
        given |= {f"{name}.{key}": value for key, value in given.pop(name, {}).items()}
    # A run may have been stopped early. One that reached its limit of tokens is alike whatever steps that took.
    steps = islice(read_lines(record.run / "metrics.jsonl"), record.exported or None)
    tokens = [line.get("sampled_tokens", 0) for line in steps]
    given["steps"] = None if 0 < given.get("max_sampled_tokens", 0) <= sum(tokens) else len(tokens)
    # Input files are known by their content, wherever they are.
    held_out = Path(given.get("eval_data") or "?").name
    files = [name for name in record.sha256 if os.path.isabs(name) and Path(name).name != held_out]
    given["inputs"] = short_digest(str(sorted(record.sha256[name] for name in files)))[:8]
    given |= {key: Path(given[key]).name for key in ("data", "db", "model") if os.path.isabs(given.get(key) or "")}
    # A script's functions are named, and each kind of source has a digest for each version that the run had.
    sources = record.sources or [{}]
    given["own"] = [function["name"] for function in sources[-1].get("functions", {}).values()] or record.functions
    for kind in ("core", "reward", "libraries", "functions"):
        versions = groupby(json.dumps(source.get(kind)) for source in sources)
        given[f"source.{kind}"] = ["unknown" if text == "null" else short_digest(text)[:8] for text, _ in versions]
    return given


def spelt(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def pooled(folders: list[Path]) -> Pools:
    """A pool is named by its label, or by the settings that differ. Where that is long or not unique, by a folder."""
    pools: list[list[Run]] = []
    for run in map(read_run, dict.fromkeys(folders)):
        for pool in pools:
            # Two runs with the same settings and seed must differ in something unrecorded, so they are kept apart.
            if all(other.settings == run.settings and other.seed != run.seed for other in pool):
                pool.append(run)
                break
        else:
            pools.append([run])
    keys = [key for key in differing([pool[0] for pool in pools]) if not key.startswith(("label", "source."))]
    named = {}
    for pool in pools:
        name = pool[0].settings.get("label") or pool[0].listed(keys)
        fits = name not in named and ("label" in pool[0].settings or 0 < len(name) <= NAME_WIDTH)
        named[name if fits else str(pool[0].folder)] = pool
    return named


def differing(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(chain(*(run.settings for run in runs)))
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def legend(pools: Pools) -> Iterator[str]:
    keys = differing([pool[0] for pool in pools.values()])
    for name, pool in pools.items():
        yield f"{name}: {', '.join(str(run.folder) for run in pool)}. {pool[0].listed(keys)}".strip()


def compared(pools: Pools, section: str) -> tuple[list[list[str]], list[str]]:
    """A table of one section, and what it shows in sentences."""
    answered = ((name, [run for run in pool if run.rows(section)]) for name, pool in pools.items())
    pools = {name: pool for name, pool in answered if pool}
    first_name, first = next(iter(pools.items()))
    table = [["setting", "seeds", "untrained", "trained ± spread", "less the first [95%]", ""]]
    notes = [f"{section}: {first[0].measure(section)} on {len(first[0].rows(section))} rows"]
    for name, pool in pools.items():
        measure, gain, verdict = pool[0].measure(section), "", ""
        if not all(run.took_same_test(first[0], section) for run in (*first, *pool)):
            verdict = "not ranked"
            notes.append(ADVICE)
        elif pool is not first:
            ours, theirs = [run.values(section) for run in pool], [run.values(section) for run in first]
            difference, low, high = difference_over_seeds(ours, theirs, comparisons=len(pools) - 1)
            gain, verdict = signed(measure, difference, (low, high)), verdict_of(low, high)
            if min(len(ours), len(theirs)) < 2:
                verdict = "needs seeds"
                notes.append("With one seed, an interval covers the rows alone. Run two more seeds.")
            elif verdict == "within noise":
                notes.append(f"{name} and {first_name} differ by no more than rows and seeds do.")
            else:
                notes.append(f"{name} is {verdict} than {first_name}.")
        before = number(measure, fmean(fmean(run.values(section, "before")) for run in pool))
        after = [fmean(run.values(section)) for run in pool]
        spread = f" ± {number(measure, stdev(after))}" if len(pool) > 1 else ""
        table.append([name, str(len(pool)), before, number(measure, fmean(after)) + spread, gain, verdict])
    if any(run.results[section].get("trained_on") for run in chain(*pools.values())):
        notes.append("NOT HELD OUT: some of these rows are training rows.")
    return table, list(dict.fromkeys(notes))


def comparisons(pools: Pools) -> dict[str, tuple[list[list[str]], list[str]]]:
    names = [name for run in chain(*pools.values()) for name in run.results if run.rows(name)]
    return {name: compared(pools, name) for name in dict.fromkeys(names)}
