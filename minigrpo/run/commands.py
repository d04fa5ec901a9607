"""What eval.py does once its flags are read. Each function returns the exit status; only `evaluate` loads torch."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from ..config import Config
from ..errors import UserError, printable, read_json, say
from ..evidence.audit import audit
from ..evidence.report import write_report
from ..evidence.tables import as_text
from ..task import Score, Task, load_task
from ..task.loader import own_defaults, showing
from ..task.scoring import checked_scores

AUDIT_ROWS = 200


def without_model(config: Config) -> Task:
    """The task, seeing the length limit that it would train with."""
    task = load_task(config)
    if getattr(task, "config", None) is config:
        task.config = config.filled(own_defaults(task))
    return task


def rescore(config: Config) -> int:
    task = without_model(config)
    if not config.data:
        raise UserError("--rescore needs --data, with a `completion` in each row")
    rows = task.read(config.data)
    for row in rows:
        if "completion" not in row or isinstance(row["completion"], list | dict):
            raise row.error("--rescore needs a `completion`, as text")
    examples = task.examples(rows)
    for start in range(0, len(examples), 256):
        part = examples[start : start + 256]
        usable = [example for example in part if not example.left_out]
        texts = ["" if e.row["completion"] is None else str(e.row["completion"]) for e in usable]
        scores = iter(checked_scores(task, usable, texts) if usable else [])
        for example in part:
            score = Score(None, "skipped", example.left_out) if example.left_out else next(scores)
            print(json.dumps({"reward": score.reward, "verdict": score.verdict, "reason": score.reason}))
    return 0


def audit_reward(config: Config) -> int:
    task = without_model(replace(config, holdout=0))
    splits = task.splits()
    examples = [e for e in splits.get("train") or splits.get("test", []) if not e.left_out]
    if not examples:
        raise UserError("no row is left to audit")
    print(printable(result := audit(task, examples, AUDIT_ROWS)))
    return 1 if result.failures else 0


def evaluate(config: Config, run: Path | None, out: Path | None, rows: int | None) -> int:
    if run and not (run / "model").is_dir():
        raise UserError(f"{run} has no model/ yet; finish it with --resume {run}")
    if rows == 0:
        raise UserError("--eval-examples 0 leaves nothing to evaluate; without the flag, every row is used")
    if out and out != run and (out / "config.yaml").exists():
        raise UserError(f"--out {out} is the folder of another run")
    from ..evidence.evaluate import Evaluation
    from .checkpoint import check_base, check_holdout
    from .folder import locked
    from .prepare import on_this_machine, planned, prepare, ranked, task_and_splits

    config = on_this_machine(config, run) if run else config
    task, splits = task_and_splits(config)
    splits = {name: examples for name, examples in splits.items() if name != "train"}
    if not any(splits.values()):
        raise UserError("there are no held-out rows; give --data")
    setup = prepare(ranked(config, task), task, splits)
    if not any(setup.splits.values()):
        first = next(example for examples in setup.left_out.values() for example in examples)
        raise UserError(f"no row is left to evaluate ({first.source}: {first.left_out})")
    if run:
        check_holdout(run, config)
        check_base(run, setup.base)
    planned(setup, config, training=False)
    if folder := out or run:
        folder.mkdir(parents=True, exist_ok=True)
    with locked(folder) if folder else nullcontext(), showing(task, setup.config):
        print(as_text({config.model: Evaluation(setup, rows).run(folder, run and run / "model")}))
        if folder:
            say(f"report: {write_report([folder], folder / 'report.html')}")
    return 0


def compare_runs(runs: list[Path], out: Path) -> int:
    for run in runs:
        if not (run / "eval.json").is_file():
            raise UserError(f"{run} has no eval.json; evaluate it alone first")
    print(as_text({str(run): read_json(run / "eval.json") for run in runs}))
    out.mkdir(parents=True, exist_ok=True)
    say(f"report: {write_report(runs, out / 'comparison.html')}")
    return 0
