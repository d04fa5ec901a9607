"""A task that a tiny model can learn: write lower-case letters."""

from minigrpo import Example, Score, Task


class Letters(Task):
    learning_rate = 1e-2
    max_new_tokens = 6

    def built_in(self):
        return {
            split: [{"prompt": f"{split} {'n' * (n % 5)}{n}"} for n in range(count)]
            for split, count in {"train": 22, "test": 12}.items()
        }

    def examples(self, rows):
        return [Example([{"role": "user", "content": row["prompt"]}], row) for row in rows]

    def score(self, examples, completions):
        shares = [sum("a" <= c <= "z" for c in text) / self.max_new_tokens for text in completions]
        return [Score(share, "correct" if share > 0.8 else "wrong", f"{share:.0%} letters") for share in shares]
