"""Answering with no right answer at hand: check the greedy answer, and if it is unusable, sample more and vote."""

from collections import Counter

from ..backend.setup import Setup
from ..batch import Ids
from ..sampler import Completions
from ..task import Answer, Example

RETRIES = 8


def checked_answers(setup: Setup, examples: list[Example], completions: list[Ids]) -> list[Answer]:
    """What the task makes of each completion. One that was cut off may pass its check, but is only half an answer."""
    texts = [str(setup.decode(ids)) for ids in completions]
    answers = setup.task.usable(examples, texts)
    if answers is None:
        return [Answer(text) for text in texts]
    cut_off = f"cut off at {setup.config.max_new_tokens} tokens (--max-new-tokens)"
    return [
        a if setup.tokenizer.ended(ids) else a.refused(cut_off) for a, ids in zip(answers, completions, strict=True)
    ]


def vote(setup: Setup, example: Example, group: Completions) -> tuple[Ids, Answer] | None:
    """The first completion that gives the commonest usable result, if any is usable."""
    answers = checked_answers(setup, [example] * len(group), group)
    usable = [(ids, answer) for ids, answer in zip(group, answers, strict=True) if answer.ok]
    votes = Counter(answer.result for _, answer in usable)
    return max(usable, key=lambda pair: votes[pair[1].result], default=None)
