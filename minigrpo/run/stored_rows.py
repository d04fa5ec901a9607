"""Gives a stored run the rows that it began with, even where today's rules would hold out or leave out others."""

from dataclasses import replace

from ..backend.files import read_lines
from ..errors import say
from ..evidence.record import Record, fingerprint
from ..task import Example, Task
from ..task.data import Row
from ..task.loader import with_system

Splits = dict[str, list[Example]]


def place(source: str) -> str:
    """Where a row stands in its file, such as "line 7", wherever that file is now."""
    return source.rpartition(", ")[2]


def is_at(example: Example, places: set[str]) -> bool:
    return isinstance(example.row, Row) and place(example.source) in places


def left_out_of_training(record: Record) -> list[dict[str, str]]:
    return [line for line in read_lines(record.run / "left_out.jsonl") if line["split"] == "train"]


def as_left_out(record: Record, examples: list[Example]) -> list[Example]:
    """Leave out exactly the training rows that the stored run left out."""
    places = [place(example.source) for example in examples]
    if not (record.run / "left_out.jsonl").exists() or len(set(places)) < len(places):
        return examples
    why = {place(line["source"]): line["why"] for line in left_out_of_training(record)}
    return [replace(example, left_out=why.get(where, "")) for example, where in zip(examples, places, strict=True)]


def as_split(record: Record, task: Task, splits: Splits) -> Splits:
    """Today's `splits` of --data, or the run's own if they differ. A row that it trained on is never held out."""
    config = task.config
    if not config.data or config.eval_data or splits.keys() != {"train", "test"}:
        return splits
    trained, left_out = set(record.prompts), left_out_of_training(record)
    today = {fingerprint(example.text) for example in splits["train"]}
    # The split is unchanged if today's training prompts are the run's, plus at most the rows that it left out.
    if trained <= today and len(today - trained) <= len(left_out):
        return splits

    lists_all_prompts = bool(record.folder)  # otherwise `prompts` has only those in the run's logs
    if lists_all_prompts and trained <= today | {fingerprint(example.text) for example in splits["test"]}:
        task.config = replace(config, holdout=0)  # to get every row, in the order of the file
        examples = with_system([example for split in task.splits().values() for example in split], config)
        task.config, places = config, {place(line["source"]) for line in left_out}
        own: Splits = {"train": [], "test": []}
        for example in examples:
            own["train" if fingerprint(example.text) in trained or is_at(example, places) else "test"].append(example)
        return own

    # The list is gone, or the prompts are worded anew. The logs still say which rows were sampled.
    logs = (stage / "samples.jsonl" for stage in (record.run, record.run / "warm"))
    sampled = {place(line["source"]) for log in logs for line in read_lines(log)}
    unseen = [example for example in splits["test"] if not is_at(example, sampled)]
    if len(unseen) < len(splits["test"]):
        say("warning: the run's own held-out rows cannot be recovered, so others that it never sampled are used.")
    return splits | {"test": unseen}
