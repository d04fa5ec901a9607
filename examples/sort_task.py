"""A complete task: sort a few numbers.

python eval.py --task examples/sort_task.py --audit
python train.py --task examples/sort_task.py
"""

import random

from minigrpo import Example, Probes, Score, Task


class Sort(Task):
    max_new_tokens = 32

    def splits(self) -> dict[str, list[Example]]:
        rng, examples = random.Random(0), []
        for _ in range(1000):
            numbers = rng.sample(range(100), 6)
            prompt = f"Sort these numbers from low to high: {numbers}. Answer with the list alone."
            examples.append(Example([{"role": "user", "content": prompt}], {"sorted": sorted(numbers)}))
        return {"train": examples[:800], "test": examples[800:]}

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        return [
            Score(1.0, "correct")
            if text.strip() == str(e.row["sorted"])
            else Score(0.0, "wrong", "not the sorted list")
            for e, text in zip(examples, completions, strict=True)
        ]

    def probes(self, example: Example) -> Probes:
        """Optional: answers with which the audit tests the reward."""
        return Probes(right=str(example.row["sorted"]), near_misses=[str(example.row["sorted"][::-1])], cheats=["[]"])
