"""Draw a prompt's group again until its rewards differ, so that hard and easy prompts teach too.

After "Reinforce-Ada" (arXiv 2510.04996), which also balances the group and takes the baseline from all its draws.

python -m benchmarks.testbed examples/redraw.py -- --rounds 2
"""

from dataclasses import replace

from minigrpo.backend.setup import Setup
from minigrpo.cli import train_command
from minigrpo.trainer import Group, Trainer, sample_and_score

OPTIONS = {"rounds": 3}  # at most, after the first


def redraw(setup: Setup, trainer: Trainer, step: int) -> list[Group]:
    groups = sample_and_score(trainer, step)
    for turn in range(1, OPTIONS["rounds"] + 1):
        flat = [g for g, group in enumerate(groups) if group.flat]
        again = sample_and_score(trainer, step, [groups[g].example for g in flat], turn)
        for g, group in zip(flat, again, strict=True):
            if not group.flat:
                groups[g] = replace(group, first_drawn=groups[g])  # the log measures the first, which is unbiased
    return groups


if __name__ == "__main__":
    raise SystemExit(train_command(collect=redraw, options=OPTIONS))
