"""A task on which every idea acts: a tiny model is seldom right, and a row has a right answer."""

from minigrpo import Example, Score, Task


class Rare(Task):
    learning_rate = 1e-3
    max_new_tokens = 6
    recipe = {"prompts_per_step": 6}

    def splits(self):
        return {"train": [Example([{"role": "user", "content": f"row {n}"}]) for n in range(20)]}

    def score(self, examples, completions):
        return [Score(1.0, "correct") if "a" <= text[:1] <= "z" else Score(0.0, "error") for text in completions]

    def right_answer(self, example):
        return "abc"
