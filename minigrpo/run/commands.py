"""What eval.py does once its flags are read. Each returns the exit status; only those that need a model load torch."""

import json
import textwrap
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..backend.files import locked
from ..config import given
from ..errors import UserError, printable, say
from ..evidence.audit import audit
from ..evidence.pooling import comparisons, legend, pooled
from ..evidence.report import write_report
from ..evidence.tables import aligned, as_text
from ..task import Answer, Score
from ..task.loader import with_system
from ..task.scoring import checked_scores, idle_options
from .settings import Choices, configured

AUDIT_ROWS = 200
SHOWN_ROWS, SHOWN_WIDTH = 20, 60  # of a result's table, and of one of its cells


def rescore(choices: Choices) -> int:
    task, _ = configured([{"answer_opening": ""}, *choices.layers()])  # nobody began these completions for their writer
    if not (config := task.config).data:
        raise UserError("--rescore needs --data, with a `completion` in each row")
    rows = task.read(config.data)
    for row in rows:
        if "completion" not in row or isinstance(row["completion"], list | dict):
            raise row.error("--rescore needs a `completion`, as text")
    examples = with_system(task.examples(rows), config)
    for message in idle_options(task, examples):
        say(f"warning: {message}.")
    usable = [example for example in examples if not example.left_out]
    texts = ["" if e.row["completion"] is None else str(e.row["completion"]) for e in usable]
    # They are scored in one call, since a reward may compare the completions of one prompt, wherever those stand.
    scores = iter(checked_scores(task, usable, texts) if usable else [])
    for example in examples:
        score = Score(None, "skipped", example.left_out) if example.left_out else next(scores)
        print(json.dumps({"reward": score.reward, "verdict": score.verdict, "reason": score.reason}))
    return 0


def audit_reward(choices: Choices) -> int:
    task, _ = configured([*choices.layers(), {"holdout": 0}])
    splits = task.splits()
    examples = [e for e in splits.get("train") or splits.get("test", []) if not e.left_out]
    if not examples:
        raise UserError("no row is left to audit")
    for message in idle_options(task, examples):
        say(f"warning: {message}.")
    print(printable(result := audit(task, with_system(examples, task.config), AUDIT_ROWS)))
    return 1 if result.failures else 0


def evaluate(choices: Choices) -> int:
    """Only a flag's `out` and `eval_examples` count here: those of a file are meant for training."""
    flags, record = given(choices.config), choices.record
    run = record.model.parent if record else None  # one with no model is refused
    folder = Path(flags["out"]) if "out" in flags else run
    if flags.get("eval_examples") == 0:
        raise UserError("--eval-examples 0 leaves nothing to evaluate; without the flag, every row is used")
    if folder and (folder / "config.yaml").exists() and not (run and folder.samefile(run)):
        raise UserError(f"--out {folder} is the folder of another run")
    if "data" in flags and "eval_data" not in flags:
        choices = replace(choices, config=replace(choices.config, data="", eval_data=flags["data"]))
    from ..evidence.evaluate import Evaluation
    from .card import write_card
    from .prepare import prepare
    from .results import export_saved, is_stale
    from .resuming import check_base, check_holdout

    setup = prepare(choices, "evaluate")
    if record:
        check_holdout(record, setup.config)
        check_base(record, setup.base)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    with locked(folder) if folder else nullcontext():
        if record and is_stale(record):
            with nullcontext() if folder and folder.samefile(record.run) else locked(record.run):
                export_saved(setup, record)
        print(as_text(Evaluation(setup, flags.get("eval_examples")).run(folder, record)))
        if record and folder and folder.samefile(record.run):
            write_card(record, record.run)
        if folder:
            say(f"report: {write_report([folder], folder / 'report.html')}")
    return 0


def ask(choices: Choices, questions: Iterable[str], as_json: bool) -> int:
    from .asking import Assistant

    assistant, status = Assistant(choices), 0
    for question in questions:
        answer = assistant.ask(question)
        status |= not answer.ok
        if as_json:
            given = answer.answer if answer.value is None else answer.value
            fields = {"answer": given, "ok": answer.ok, "reason": answer.reason}
            result = {"columns": answer.columns, "rows": answer.rows} if answer.columns is not None else {}
            print(json.dumps(fields | result, default=bytes.hex), flush=True)
        else:
            print(printable(shown(answer)), flush=True)
    return status


def shown(answer: Answer) -> str:
    if answer.answer is None:
        return f"no answer: {answer.reason}"
    if answer.columns is None or answer.rows is None:
        return answer.answer
    cells = [["NULL" if value is None else str(value) for value in row] for row in answer.rows[:SHOWN_ROWS]]
    lines = [[" ".join(cell.split()) for cell in row] for row in (answer.columns, *cells)]
    table = aligned([[cell[:SHOWN_WIDTH] + "…" if len(cell) > SHOWN_WIDTH else cell for cell in row] for row in lines])
    count = "1 row" if len(answer.rows) == 1 else f"{len(answer.rows)} rows"
    count = f"the first {SHOWN_ROWS} of {count}" if len(answer.rows) > SHOWN_ROWS else count
    notes = f"{count}; {answer.reason}" if answer.reason else count
    return f"{answer.answer}\n{table}\n({notes})\n"


def compare_runs(runs: list[Path], out: Path) -> int:
    pools, wrap = pooled(runs), partial(textwrap.fill, width=120, subsequent_indent="  ")
    blocks = ["\n".join(map(wrap, legend(pools)))]
    for table, (title, *notes) in comparisons(pools).values():
        blocks.append("\n".join([title, aligned(table), *map(wrap, notes)]))
    print(printable("\n\n".join(blocks)))
    out.mkdir(parents=True, exist_ok=True)
    say(f"report: {write_report(runs, out / 'comparison.html')}")
    return 0
