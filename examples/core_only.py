"""GRPO on the real model with the core alone: no `Config`, task or run folder. It teaches the model to be brief.

python examples/core_only.py
"""

from collections.abc import Callable

from minigrpo.adapters import with_adapters
from minigrpo.huggingface import load_model, locate
from minigrpo.model import Model
from minigrpo.optimizer import Optimizer, Schedule
from minigrpo.sampler import GroupSampler
from minigrpo.settings import Settings
from minigrpo.tokenizer import Tokenizer
from minigrpo.trainer import Trainer, rewards_of, sample_and_score
from minigrpo.whitening import Whitened

QUESTIONS = [f"What is {a} times {b}?" for a in range(2, 10) for b in range(2, 10)]


def brevity(answer: str) -> float:
    return -len(answer)


def train(model: str, questions: list[str], reward: Callable[[str], float], steps: int) -> Model:
    config, folder = Settings(max_new_tokens=24), locate(model)
    tokenizer = Tokenizer(folder)
    reference = load_model(folder).requires_grad_(False)
    policy = with_adapters(reference, rank=32, train_a=False)  # the whitened optimizer trains only B
    trainer = Trainer(
        config=config,
        examples=questions,
        encode=lambda question: tokenizer.encode([{"role": "user", "content": question}]),
        score=lambda _, groups: [[reward(tokenizer.decode(ids)) for ids in group] for group in groups],
        policy=policy,
        reference=reference,
        optimizer=Optimizer(policy, Whitened, Schedule(peak=1.2e-4, warmup_steps=2, last_step=steps)),
        sampler=GroupSampler(
            model=policy,
            ended=tokenizer.ended,
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature,
            token_budget=config.token_budget,
        ),
    )
    for step in range(1, steps + 1):
        groups = sample_and_score(trainer, step)
        rewards = rewards_of(groups)  # [groups, rollouts]
        metrics = trainer.learn(groups, trainer.algorithm.advantages(rewards), step)
        example = tokenizer.decode(groups[0].completions[0])
        print(f"step {step}: reward {rewards.mean():.1f}, gradient norm {metrics['grad_norm']:.2f}, {example!r}")
    return policy


if __name__ == "__main__":
    train("ibm-granite/granite-4.0-350m", QUESTIONS, brevity, steps=8)
