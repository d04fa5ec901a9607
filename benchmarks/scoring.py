"""How long the SQL reward takes over 128 completions: python -m benchmarks.scoring

Each batch is 16 built-in questions with 8 distinct completions: right ones, near misses and one that fails to run.
"""

import time
from statistics import median

from minigrpo import Config, Example, Task, load_task

BATCHES, PROMPTS, ROLLOUTS = 21, 16, 8


def completions(task: Task, example: Example) -> list[str]:
    probes = task.probes(example)
    queries = [probes.right, *probes.near_misses[:2], f"{probes.right}".replace("SELECT", "SELECT nmae,", 1)]
    # Equal queries run only once, so a comment makes each distinct.
    return [f"```sql\n{queries[n % len(queries)]} -- {n}\n```" for n in range(ROLLOUTS)]


def main() -> None:
    task = load_task(Config(task="sql"))
    examples, seconds = task.splits()["train"], []
    for start in range(0, BATCHES * PROMPTS, PROMPTS):
        batch = examples[start : start + PROMPTS]
        texts = [text for example in batch for text in completions(task, example)]
        started = time.perf_counter()
        task.score([example for example in batch for _ in range(ROLLOUTS)], texts)
        seconds.append(time.perf_counter() - started)
    print(f"{PROMPTS * ROLLOUTS} completions: median {median(seconds):.3f} s, slowest {max(seconds):.3f} s")


if __name__ == "__main__":
    main()
