"""The order in which training meets the examples. The seed and the step alone decide, so a run can resume exactly."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .contract import Example


def examples_at(examples: Sequence[Example], step: int, count: int, seed: int, per_topic: int) -> list[Example]:
    """The `count` examples of a step. Each epoch has its own shuffle."""
    first_epoch, start = divmod((step - 1) * count, len(examples))
    order: list[Example] = []
    for epoch in range(first_epoch, step * count // len(examples) + 1):
        rng = np.random.default_rng((seed, 0, epoch))  # no step is 0, so no sampling has this seed
        shuffled = [examples[index] for index in rng.permutation(len(examples))]
        order += in_runs(shuffled, per_topic, rng) if per_topic > 1 else shuffled
    return order[start : start + count]


def in_runs(examples: list[Example], length: int, rng: np.random.Generator) -> list[Example]:
    """The examples in runs of one topic, whose prompts begin alike and are computed together."""
    topics = defaultdict(list)
    for example in examples:
        topics[example.topic].append(example)
    runs = [topic[start : start + length] for topic in topics.values() for start in range(0, len(topic), length)]
    runs = [runs[index] for index in rng.permutation(len(runs))]
    runs.sort(key=lambda run: len(run) < length)  # a short run would put all later ones across two steps
    return [example for run in runs for example in run]
