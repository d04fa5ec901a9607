"""General ability: short items that code can check and that no task trains on."""

import re
from pathlib import Path

from ..task import Example, Score, Task
from ..task.data import Row

FLAGS = re.IGNORECASE | re.DOTALL
# The start of JSON or SQL. Only the start, because the answer may be cut off.
STRUCTURED = re.compile(
    r"""\s*(```(?i:json|sql)|(```\s*)?(\[?\s*\{\s*["'}]|\[\s*"|SELECT\s+\S|select\s.+\sfrom\s.+;))"""
)


class GeneralAbility(Task):
    """An answer is right if the row's `match` pattern is found in it, its `avoid` is not, and it is no JSON or SQL."""

    max_new_tokens = 48
    other_columns = ("match", "avoid", "kind")

    def splits(self) -> dict[str, list[Example]]:
        return {"general": self.examples(self.read(self.config.general or Path(__file__).with_suffix(".jsonl")))}

    def examples(self, rows: list[Row]) -> list[Example]:
        for row in rows:
            row.text("match", "avoid")
            for column in ("match", "avoid"):
                try:
                    row[column] = re.compile(row.text(column, required=False), FLAGS).pattern
                except re.error as error:
                    raise row.error(f"{column} is not a regular expression: {error}") from error
        return [Example([{"role": "user", "content": row.text("prompt")}], row) for row in rows]

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        scores = []
        for example, completion in zip(examples, completions, strict=True):
            row, answer = example.row, completion.strip()
            structured = bool(STRUCTURED.match(answer))
            if structured:
                reason = "answered in JSON or SQL"
            elif not re.search(row["match"], answer, FLAGS):
                reason = f"does not match {row['match']}"
            else:
                reason = f"matches {row['avoid']}" if row["avoid"] and re.search(row["avoid"], answer, FLAGS) else ""
            by_kind = {f"{row['kind']}_accuracy": float(not reason)} if row.get("kind") else {}
            metrics = {"json_or_sql_rate": float(structured), **by_kind}
            scores.append(Score(None, "wrong" if reason else "correct", reason, metrics))
        return scores
