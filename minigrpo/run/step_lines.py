"""A step of GRPO -> its line of metrics.jsonl, and its lines of samples.jsonl.

reward, reward_std, accuracy, verdict/NAME   over the step's completions, as are the task's own metrics
flat_share                groups whose rewards are all equal. Of its parts, flat_right_share wants harder rows, and
                          flat_wrong_share wants easier rows, partial credit or larger groups
all_wrong_share           groups with no correct completion
replaced_share            groups that --resample or a script replaced
loss, grad_norm           the norm is taken before clipping
kl, entropy, clip_fraction   means over the trained tokens of the KL term, of -log p and of being clipped. A step that
                          skips every group has none of the three, and with --beta 0 `kl` is 0
completion_length, cut_off_share   in tokens; completions that ran into --max-new-tokens
sampled_tokens            all that the step sampled, those of dropped groups too
seconds                   the sum of sample_seconds, score_seconds and learn_seconds

A task's metric that has the name of one of these is logged as logged/NAME.
"""

from collections import Counter
from dataclasses import replace
from itertools import cycle, islice
from statistics import fmean, pstdev

from torch import Tensor

from ..backend.setup import Setup
from ..task.scoring import means, top_answer_share
from ..trainer import Group
from .log import Line


def as_drawn(group: Group) -> Group:
    """The policy's own work, which nothing that was replaced or supplied may bias.

    Its completions stand in for those that were supplied, so that every group still counts the same.
    """
    group = group.first_drawn or group
    rollouts = len(group.completions)
    own = list(islice(cycle(r for r in range(rollouts) if r not in group.supplied), rollouts))
    return Group(group.example, group.prompt, [group.completions[r] for r in own], [group.scores[r] for r in own])


def flat_kind(group: Group) -> str | None:
    if not group.flat:
        return None
    return "right" if all(score.right for score in group.scores) else "wrong" if all_wrong(group) else "other"


def all_wrong(group: Group) -> bool:
    return all(score.verdict and score.graded and not score.right for score in group.scores)


def metrics_line(step: int, groups: list[Group], metrics: Line, setup: Setup) -> Line:
    drawn = [group for group in map(as_drawn, groups) if group.scores]
    scores = [replace(s, reward=reward) for g in drawn for s, reward in zip(g.scores, g.rewards, strict=True)]
    kinds = Counter(map(flat_kind, groups))
    own = metrics | {
        "flat_share": fmean(group.flat for group in groups),
        **{f"flat_{kind}_share": kinds[kind] / len(groups) for kind in ("right", "wrong", "other")},
        "replaced_share": fmean(group.first_drawn is not None for group in groups),
    }
    if completions := [ids for group in drawn for ids in group.completions]:  # a step may only replay
        verdicts = Counter(score.verdict for score in scores if score.verdict)
        own |= {
            "reward_std": pstdev([score.reward for score in scores if score.reward is not None] or [0.0]),
            "all_wrong_share": fmean(map(all_wrong, drawn)),
            "completion_length": fmean(map(len, completions)),
            "cut_off_share": 1 - fmean(map(setup.tokenizer.ended, completions)),
            "top_answer_share": top_answer_share(scores, [setup.decode(ids) for ids in completions]),
            **{f"verdict/{verdict}": count / len(scores) for verdict, count in sorted(verdicts.items())},
        }
    tasks = {f"logged/{name}" if name in (*own, "step") else name: mean for name, mean in means(scores).items()}
    return {"step": step, "reward": None} | tasks | own


def sample_lines(step: int, groups: list[Group], step_advantages: Tensor, setup: Setup) -> list[Line]:
    lines = []
    for g, group in enumerate(groups):
        advantages = map(fmean, group.advantages) if group.advantages else step_advantages[g].tolist()
        for r, (ids, score, advantage) in enumerate(zip(group.completions, group.scores, advantages, strict=True)):
            own = {"step": step, "group": g, "source": group.example.source, "prompt": group.example.text}
            own |= {"completion": setup.decode(ids), "reward": group.rewards[r], "advantage": advantage}
            own |= {"verdict": score.verdict, "reason": score.reason}
            own |= {"supplied": True} if r in group.supplied else {}
            lines.append(own | {f"logged/{name}" if name in own else name: v for name, v in score.extra.items()})
    return lines
