"""Several runs -> one row for each setting, and whether it differs from the first by more than rows and seeds do."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ..backend.files import read_lines
from ..config import Config, every_setting
from ..errors import UserError, read_json
from .record import WATCHING, Record, read_record
from .source import short_digest
from .stats import difference_over_seeds
from .tables import number, sections

IGNORED = WATCHING - {"label"} | {"seed", "date", "revision", "eval_data"}
FIRST_NAMED = ("task", "model", "algorithm", "lora_rank", "warm_start", "own")  # other settings follow from these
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

    def took_same_test(self, other: "Run", section: str) -> bool:
        differing = {k for k in self.settings | other.settings if self.settings.get(k) != other.settings.get(k)}
        tasks = {Path(run.settings.get("task", "")).name for run in (self, other)}
        if len(tasks) > 1 or "reward.correct" in differing or self.measure(section) != other.measure(section):
            return False
        rewritten = len({run.settings.get("source.reward") for run in (self, other)} - {"unknown", None}) > 1
        if self.measure(section) == "reward" and (rewritten or any(key.startswith("reward.") for key in differing)):
            return False
        ours, theirs = self.rows(section), other.rows(section)
        if [line["prompt"] for line in ours] == [line["prompt"] for line in theirs]:
            return True
        reworded = any(key.startswith(("reward.", "system")) for key in differing) and "inputs" not in differing
        return reworded and [Path(a["source"]).name for a in ours] == [Path(b["source"]).name for b in theirs]


Pools = dict[str, list[Run]]  # by name, the runs that differ only in their seed


def read_run(folder: Path) -> Run:
    if not (folder / "eval.json").is_file():
        raise UserError(f"{folder} has no eval.json; evaluate it alone first")
    results = read_json(folder / "eval.json")
    given = {"model": results["model"]}  # all that is known of a model that was only evaluated
    if (folder / "config.yaml").exists():
        record = read_record(folder, strict=False)
        # A setting that it lacks came later, and its default is how things were. A clip bound is null in that case.
        given = every_setting(Config()) | {"clip_low": None, "clip_high": None} | record.settings
        for name in ("reward", "options"):
            given |= {f"{name}.{key}": value for key, value in given.pop(name).items()}
        given |= code_of(record) | {"steps": steps_of(record)}
        held_out = Path(given.get("eval_data") or "?").name  # inputs are known by their content, wherever they are
        files = {name: content for name, content in record.sha256.items() if os.path.isabs(name)}
        given["inputs"] = sorted(content[:6] for name, content in files.items() if Path(name).name != held_out)[:8]
        given |= {key: Path(given[key]).name for key in ("data", "db", "model") if os.path.isabs(given.get(key) or "")}
    settings = {key: spelt(value) for key, value in given.items() if key not in IGNORED and value not in (None, [], {})}
    return Run(folder, given.get("seed"), settings, sections(results), list(read_lines(folder / "answers.jsonl")))


def steps_of(record: Record) -> int | None:
    """Those that the model took, since a run may have been stopped. None if it went on to its limit of tokens."""
    steps = islice(read_lines(record.run / "metrics.jsonl"), record.exported or None)
    tokens = [line.get("sampled_tokens", 0) for line in steps]
    return None if 0 < record.settings.get("max_sampled_tokens", 0) <= sum(tokens) else len(tokens)


def code_of(record: Record) -> dict[str, Any]:
    """The names of a script's functions, and a digest of each kind of source in each version that the run had."""
    functions = record.sources[-1].get("functions", {}) if record.sources else {}
    code: dict[str, Any] = {"own": [function["name"] for function in functions.values()] or record.functions}
    for kind in ("core", "reward", "libraries", "functions"):
        versions = (json.dumps(version.get(kind)) for version in record.sources or [{}])
        digests = ["unknown" if text == "null" else short_digest(text)[:8] for text, _ in groupby(versions)]
        code[f"source.{kind}"] = digests
    return code


def spelt(value: Any) -> str:
    return ",".join(map(spelt, value)) if isinstance(value, list) else value if isinstance(value, str) else repr(value)


def pooled(folders: list[Path]) -> Pools:
    """Two runs with the same settings and seed must differ in something unrecorded, so they are kept apart."""
    pools: list[list[Run]] = []
    for run in map(read_run, dict.fromkeys(folders)):
        alike = (pool for pool in pools if all(r.settings == run.settings and r.seed != run.seed for r in pool))
        if pool := next(alike, None):
            pool.append(run)
        else:
            pools.append([run])
    labels = [pool[0].settings.get("label", "") for pool in pools]
    is_named = [bool(own) and labels.count(own) == 1 for own in labels]
    keys: list[str] = []  # as few as tell the pools apart
    for key in (*FIRST_NAMED, *differing(pools)):
        if len({label(pool, [*keys, key]) for pool in pools}) > len({label(pool, keys) for pool in pools}):
            keys.append(key)
    names = [labels[n] if is_named[n] else label(pool, keys) for n, pool in enumerate(pools)]
    fits = [names.count(name) == 1 and (is_named[n] or 0 < len(name) <= NAME_WIDTH) for n, name in enumerate(names)]
    return {names[n] if fits[n] else str(pool[0].folder): pool for n, pool in enumerate(pools)}


def differing(pools: Iterable[list[Run]]) -> list[str]:
    settings = [pool[0].settings for pool in pools]
    return [key for key in {k: 0 for s in settings for k in s} if len({s.get(key) for s in settings}) > 1]


def label(pool: list[Run], keys: list[str]) -> str:
    return " ".join(f"{key}={pool[0].settings.get(key, 'default')}" for key in keys)


def legend(pools: Pools) -> list[str]:
    keys = differing(pools.values())
    return [f"{name}: {', '.join(str(r.folder) for r in p)}. {label(p, keys)}".strip() for name, p in pools.items()]


def compared(pools: Pools, section: str) -> tuple[list[list[str]], list[str]]:
    """A table of one section, and what it shows in sentences."""
    pools = {name: runs for name, pool in pools.items() if (runs := [run for run in pool if run.rows(section)])}
    first_name, first = next(iter(pools.items()))
    measure, notes = first[0].measure(section), []
    table = [["setting", "seeds", "untrained", "trained ± spread", "less the first [95%]", ""]]
    for name, pool in pools.items():
        own = pool[0].measure(section)
        before, after = ([fmean(run.values(section, side)) for run in pool] for side in ("before", "after"))
        spread = f" ± {number(own, stdev(after))}" if len(after) > 1 else ""
        cells = [name, str(len(after)), number(own, fmean(before)), number(own, fmean(after)) + spread]
        if not all(run.took_same_test(first[0], section) for run in (*first, *pool)):
            table.append([*cells, "", "not ranked"])
            notes.append(ADVICE)
        elif pool is first:
            table.append([*cells, "", ""])
        else:
            ours, theirs = ([run.values(section) for run in p] for p in (pool, first))
            difference, low, high = difference_over_seeds(ours, theirs, comparisons=len(pools) - 1)
            form = "+.1%" if measure == "accuracy" else "+.3g"
            verdict = "better" if low > 0 else "worse" if high < 0 else "within noise"
            if min(len(ours), len(theirs)) < 2:
                verdict, note = "needs seeds", "With one seed, an interval covers the rows alone. Run two more seeds."
            elif verdict == "within noise":
                note = f"{name} and {first_name} differ by no more than rows and seeds do."
            else:
                note = f"{name} is {verdict} than {first_name}."
            table.append([*cells, f"{difference:{form}} [{low:{form}}, {high:{form}}]", verdict])
            notes.append(note)
    if any(run.results[section].get("trained_on") for pool in pools.values() for run in pool):
        notes.append("NOT HELD OUT: some of these rows are training rows.")
    return table, [f"{section}: {measure} on {len(first[0].rows(section))} rows", *dict.fromkeys(notes)]


def comparisons(pools: Pools) -> dict[str, tuple[list[list[str]], list[str]]]:
    names = {name: 0 for pool in pools.values() for run in pool for name in run.results if run.rows(name)}
    return {name: compared(pools, name) for name in names}
