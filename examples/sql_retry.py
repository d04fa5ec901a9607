"""SQL episodes of two turns: a query that fails gets its error message back, and one more try.

python -m examples.sql_retry --task sql --steps 3

An episode is one completion: the first answer, the error, and the second answer. The model did not write the error,
so its tokens are read but not trained on. The script takes train.py's flags.
"""

from dataclasses import replace

from minigrpo.backend.setup import Setup
from minigrpo.cli import train_command
from minigrpo.trainer import Group, Trainer, sample_and_score

FAILED = ("syntax", "error")  # the verdicts of a query that did not run
FEEDBACK = "That query failed: {error:.300}\nReply with a corrected query in one ```sql block."
SECOND_TRY_SHARE = 0.5  # of the reward; were it all, failing first would cost nothing


def collect_with_retries(setup: Setup, trainer: Trainer, step: int) -> list[Group]:
    groups = sample_and_score(trainer, step)
    return [retry(setup, trainer, group, step, number) for number, group in enumerate(groups)]


def retry(setup: Setup, trainer: Trainer, group: Group, step: int, number: int) -> Group:
    failed = [r for r, score in enumerate(group.scores) if score.verdict in FAILED]
    if not failed:
        return group
    completions, scores = list(group.completions), list(group.scores)
    trained = [[True] * len(completion) for completion in completions]

    # The environment's turn.
    for r in failed:
        feedback = setup.tokenizer.next_turn(completions[r], FEEDBACK.format(error=scores[r].reason))
        feedback += setup.tokenizer.continuation(setup.config.answer_opening)
        completions[r] = completions[r] + feedback
        trained[r] += [False] * len(feedback)

    # The model's second turn, which is scored alone. Its random numbers must not be those of another turn.
    seed = trainer.seed_for(step, turn=number + 1)
    answers = trainer.sampler([group.prompt + completions[r] for r in failed], 1, seed)
    verdicts = trainer.score([group.example] * len(failed), answers)
    for r, [answer], [score] in zip(failed, answers, verdicts, strict=True):
        completions[r] = completions[r] + answer
        trained[r] += [True] * len(answer)
        reward = None if score.reward is None else SECOND_TRY_SHARE * score.reward
        scores[r] = replace(score, reward=reward, reason=f"second try: {score.reason}")
    return replace(group, completions=completions, scores=scores, trained=trained)


if __name__ == "__main__":
    raise SystemExit(train_command(collect=collect_with_retries))
