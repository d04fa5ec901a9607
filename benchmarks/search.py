"""Run trials of search.yaml, and add their results to search.jsonl: python -m benchmarks.search NAME [NAME ...]

A trial never sees a test row. It is judged on training rows that it holds out: whole databases, or topics of tickets.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import yaml

from minigrpo import Config, load_task, train
from minigrpo.backend.allocator import tune_allocator
from minigrpo.backend.files import append_lines, read_lines
from minigrpo.evidence.evaluate import Evaluation
from minigrpo.evidence.record import read_record
from minigrpo.run.prepare import prepare
from minigrpo.run.settings import Choices
from minigrpo.task.holdout import hold_out
from rewards.sql.builtin.questions import load_kinds

PLAN = Path(__file__).with_suffix(".yaml")
VALIDATION_SHARE, VALIDATION_ROWS = 0.25, 192


def trial(config: Config) -> dict[str, Any]:
    task = load_task(config)
    rows = [example.row for example in task.splits()["train"]]
    parts = hold_out(rows, task.holdout_column or "topic", task.marks(rows), VALIDATION_SHARE, seed=0)
    slow_kinds = load_kinds("slow.yaml")  # which `test` lacks too
    parts["test"] = [row for row in parts["test"] if row.get("kind") not in slow_kinds]
    with patch.object(task, "splits", return_value={name: task.examples(part) for name, part in parts.items()}):
        folder = train(config, task)
        record = read_record(folder)
        setup = prepare(Choices(config, record=record), "evaluate", task)
    shared, own = folder.parent / "base_answers.jsonl", folder / "base_answers.jsonl"
    if shared.exists():  # the untrained model answers once for all trials
        shutil.copyfile(shared, own)
    validation = Evaluation(setup, VALIDATION_ROWS).run(folder, record)["splits"]["test"]
    shutil.copyfile(own, shared)
    result = {side: validation[side] for side in ("before", "warm", "after") if side in validation}
    steps = [line for stage in (folder / "warm", folder) for line in read_lines(stage / "metrics.jsonl")]
    minutes = round(sum(line["seconds"] for line in steps) / 60, 1)
    return {"step_minutes": minutes, "threads": torch.get_num_threads(), "rows": validation["rows"], **result}


def main() -> None:
    tune_allocator()
    plan = yaml.safe_load(PLAN.read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(plan["trials"]))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.names:
        settings = plan["all"] | plan["trials"][name]
        result = trial(Config(**settings, seed=options.seed, out=f"runs/search/{name}-{options.seed}"))
        append_lines(PLAN.with_suffix(".jsonl"), [{"trial": name, "seed": options.seed, **result}])


if __name__ == "__main__":
    main()
