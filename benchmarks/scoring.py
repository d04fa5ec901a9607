"""How long the SQL reward takes over 128 completions: python -m benchmarks.scoring [CHINOOK.sqlite]

Each batch is 16 questions with 8 distinct completions: right ones, near misses and one that fails to run. The built-in
questions are scored with the twin that their set brings, and then on one of its databases alone. Given the Chinook
sample database, it also scores the model-written questions of chinook.jsonl.
"""

import sys
import time
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from minigrpo import Config, Example, Task, load_task

BATCHES, PROMPTS, ROLLOUTS = 21, 16, 8
SERIAL = count()


def completions(task: Task, example: Example) -> list[str]:
    probes = task.probes(example)
    queries = [probes.right, *probes.near_misses[:2], f"{probes.right}".replace("SELECT", "SELECT nmae,", 1)]
    # Equal queries run only once, so a comment makes each distinct.
    return [f"```sql\n{queries[n % len(queries)]} -- {next(SERIAL)}\n```" for n in range(ROLLOUTS)]


def report(name: str, task: Task, examples: list[Example]) -> None:
    seconds = []
    for start in range(0, min(len(examples) - PROMPTS + 1, BATCHES * PROMPTS), PROMPTS):
        batch = examples[start : start + PROMPTS]
        texts = [text for example in batch for text in completions(task, example)]
        started = time.perf_counter()
        task.score([example for example in batch for _ in range(ROLLOUTS)], texts)
        seconds.append(time.perf_counter() - started)
    print(f"{PROMPTS * ROLLOUTS} completions, {name}: median {median(seconds):.3f} s, slowest {max(seconds):.3f} s")


def main() -> None:
    task: Any = load_task(Config(task="sql"))
    examples = task.splits()["train"]
    report("a given twin", task, examples)
    rows = [example.row for example in examples if example.topic == examples[0].topic]
    lone = load_task(Config(task="sql", db=task.catalogue.find(rows[0]).path))
    report("a lone database", lone, [example for example in lone.examples(rows) if not example.left_out])
    for path in sys.argv[1:]:
        chinook = load_task(Config(task="sql", db=path))
        report("Chinook", chinook, chinook.examples(chinook.read(Path(__file__).with_name("chinook.jsonl"))) * BATCHES)


if __name__ == "__main__":
    main()
