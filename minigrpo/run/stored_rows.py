"""Gives a stored run the rows that it began with, even where today's rules would hold out or leave out others."""

from dataclasses import replace

from ..backend.files import read_lines
from ..errors import say
from ..evidence.record import Record, fingerprint
from ..task import Example, Task
from ..task.loader import with_system

Splits = dict[str, list[Example]]


def place(source: str) -> str:
    """Where a row stands in its file, such as "line 7", wherever that file is now."""
    return source.rpartition(", ")[2]


def as_left_out(record: Record, examples: list[Example]) -> list[Example]:
    """Leave out the very training rows that the run left out, even if a reference query has since become too slow."""
    places, file = [place(example.source) for example in examples], record.run / "left_out.jsonl"
    if not file.exists() or len(set(places)) < len(places):
        return examples
    why = {place(line["source"]): line["why"] for line in read_lines(file) if line["split"] == "train"}
    return [replace(example, left_out=why.get(where, "")) for example, where in zip(examples, places, strict=True)]


def as_stored(record: Record, task: Task, splits: Splits) -> Splits:
    """Today's `splits` of --data; or, if those hold out a training row, the run's own."""
    config = task.config
    if not config.data or config.eval_data or splits.keys() != {"train", "test"}:
        return splits
    prompts, sampled = set(record.prompts), {place(line["source"]) for line in record.samples()}

    def was_sampled(example: Example) -> bool:
        return hasattr(example.row, "source") and place(example.source) in sampled

    def was_trained(example: Example) -> bool:
        return fingerprint(example.text) in prompts or was_sampled(example)

    unseen = splits | {"test": [example for example in splits["test"] if not was_sampled(example)]}
    if prompts and prompts <= {fingerprint(example.text) for example in splits["train"]}:  # the split is the same
        return unseen
    # The run's split can be rebuilt if it listed its prompts, and they are still worded the same.
    if prompts and prompts <= {fingerprint(example.text) for split in splits.values() for example in split}:
        task.config = replace(config, holdout=0)  # to get every row, in the order of the file
        rows, task.config = with_system(task.splits()["train"], config), config
        return {"train": list(filter(was_trained, rows)), "test": [row for row in rows if not was_trained(row)]}
    if len(unseen["test"]) < len(splits["test"]):
        say("warning: the run's own held-out rows cannot be recovered, so others that it never sampled are used.")
    return unseen
