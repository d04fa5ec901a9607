"""Learn from a rare success twice: keep each group that had only one or two, and add it to a later step.

After "ExGRPO: Learning to Reason from Experience" (arXiv 2510.02245), which replays the success among new siblings.

python -m benchmarks.testbed examples/replay.py -- --delay 10
"""

from dataclasses import replace

from minigrpo.backend.setup import Setup
from minigrpo.cli import train_command
from minigrpo.trainer import Group, Trainer, sample_and_score

OPTIONS = {"delay": 5, "rare": 2}  # steps until the replay; the most successes that count as rare
WAITING: dict[int, list[Group]] = {}  # by the step that replays them


def replay(setup: Setup, trainer: Trainer, step: int) -> list[Group]:
    groups = sample_and_score(trainer, step)
    for group in groups:
        if 0 < sum(score.right for score in group.scores) <= OPTIONS["rare"]:
            # The policy will have moved by then, and the ratio to `old` is clipped where it has moved far.
            old = setup.log_probs(trainer.policy, group.prompt, group.completions)
            kept = replace(group, old=old, supplied=range(len(old)))
            WAITING.setdefault(step + OPTIONS["delay"], []).append(kept)
    return groups + WAITING.pop(step, [])


if __name__ == "__main__":
    raise SystemExit(train_command(collect=replay, state=WAITING, options=OPTIONS))
