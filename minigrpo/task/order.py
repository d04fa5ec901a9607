"""An order of the examples that keeps those of one topic together, for --prompts-per-topic."""

from collections import defaultdict

from numpy.random import Generator

from .contract import Example


def in_blocks(length: int, examples: list[Example], rng: Generator) -> list[Example]:
    """The examples in blocks of one topic. Their prompts share a prefix, which is then computed only once."""
    if length == 1:
        return examples
    topics = defaultdict(list)
    for example in examples:
        topics[example.topic].append(example)
    blocks = [topic[start : start + length] for topic in topics.values() for start in range(0, len(topic), length)]
    blocks = [blocks[index] for index in rng.permutation(len(blocks))]
    blocks.sort(key=lambda block: len(block) < length)  # a short block would make all later ones straddle two steps
    return [example for block in blocks for example in block]
