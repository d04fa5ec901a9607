"""Where a group has no right answer, put the row's own in it. The model then learns from more than rewards.

After "Learning to Reason under Off-Policy Guidance" (LUFFY, arXiv 2504.14945), without its reshaped ratio.

python -m benchmarks.testbed examples/right_answer.py
"""

from dataclasses import replace

from minigrpo.backend.setup import Setup
from minigrpo.cli import train_command
from minigrpo.trainer import Group, Trainer, sample_and_score


def with_right_answers(setup: Setup, trainer: Trainer, step: int) -> list[Group]:
    groups = sample_and_score(trainer, step)
    for g, group in enumerate(groups):
        if not any(score.right for score in group.scores) and (answer := setup.right_answer(group.example)):
            [[score]] = trainer.score([group.example], [[answer]])
            completions, scores = [answer, *group.completions[1:]], [score, *group.scores[1:]]
            groups[g] = replace(group, completions=completions, scores=scores, supplied=[0])
    return groups


if __name__ == "__main__":
    raise SystemExit(train_command(collect=with_right_answers))
