"""Did a run on the built-in SQL set learn cheaper queries? python -m benchmarks.efficiency RUN_DIR [CONTROL_DIR]

It runs the stored answers to the split `slow` again. Each line is over the rows that all of its models get right, and
gives the geometric mean of the later cost over the earlier one, with a paired 95% interval.
"""

import argparse
import math
import timeit
from contextlib import closing
from pathlib import Path
from statistics import fmean

from minigrpo import Config
from minigrpo.backend.files import read_lines
from minigrpo.evidence.stats import normal_interval
from minigrpo.evidence.tables import aligned
from rewards.sql import SqlTask
from rewards.sql.points import counted
from rewards.sql.schemas import connect

REPEATS = 20  # a query's time is the least of these, on an open connection

Costs = dict[str, dict[str, float]]  # a row's source -> a measure -> its value; only for right answers


def costs(task: SqlTask, run: Path, side: str) -> Costs:
    databases = {row.source: task.catalogue.find(row).path for row in task.built_in()["slow"]}
    result: Costs = {}
    for line in read_lines(run / "answers.jsonl"):
        if line["split"] == "slow" and line[side]["verdict"] == "correct":
            path, query = databases[line["source"]], task.query_in(line[side]["completion"])
            steps = counted(task.workers.run(path, query))
            result[line["source"]] = {"steps": steps, "microseconds": 1e6 * seconds(path, query)}
    return result


def seconds(path: Path, query: str) -> float:
    with closing(connect(path)) as database:
        return min(timeit.repeat(lambda: database.execute(query).fetchall(), number=1, repeat=REPEATS))


def compared(name: str, earlier: Costs, later: Costs, rows: set[str]) -> list[list[str]]:
    lines = []
    for measure in ("steps", "microseconds"):
        changes = [math.log(later[row][measure] / earlier[row][measure]) for row in rows]
        factor, low, high = map(math.exp, (fmean(changes), *normal_interval(changes)))
        means = [f"{fmean(side[row][measure] for row in rows):,.0f}" for side in (earlier, later)]
        lines.append([name, str(len(rows)), measure, " -> ".join(means), f"{factor:.3f} [{low:.3f}, {high:.3f}]"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("control", type=Path, nargs="?")
    options, task = parser.parse_args(), SqlTask(Config(answer_opening="```sql\n"))
    before, after = (costs(task, options.run, side) for side in ("before", "after"))
    table = [["", "rows", "measure", "mean", "factor"]]
    table += compared("untrained -> run", before, after, before.keys() & after.keys())
    if options.control:
        control = costs(task, options.control, "after")
        table += compared("untrained -> control", before, control, before.keys() & control.keys())
        table += compared("control -> run", control, after, before.keys() & after.keys() & control.keys())
    print(aligned(table))


if __name__ == "__main__":
    main()
