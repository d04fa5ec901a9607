"""The warm start: supervised fine-tuning (SFT) on the rows' right answers, before GRPO."""

import math
from dataclasses import replace

from .. import distributed
from ..adapters import frozen_copy
from ..backend.setup import Setup
from ..batch import Predictions, pack_completions
from ..optimizer import MakeOptimizer, Schedule
from ..trainer import Trainer
from .run import Run


def fine_tune_on_answers(setup: Setup, trainer: Trainer, make_optimizer: MakeOptimizer, run: Run) -> None:
    """The loss is the mean of -log policy over the tokens of a step's answers. The result becomes GRPO's reference."""
    config, policy, optimizer = setup.config, trainer.policy, trainer.optimizer
    on_answers = replace(trainer, examples=setup.answered)
    for_grpo = optimizer.make, optimizer.schedule
    warmup_steps = min(config.warmup_steps, math.ceil(config.warm_start / 2))
    optimizer.restart(make_optimizer, Schedule(config.warm_learning_rate, warmup_steps, config.warm_start))

    for step in run.steps(warm=True):
        chosen = on_answers.examples_at(step, config.warm_prompts_per_step)
        pairs = [(setup.encode(example), setup.right_answer(example)) for example in chosen]
        tokens, losses = sum(len(answer) for _, answer in pairs), []
        for batch in pack_completions(distributed.share(pairs), config.token_budget, policy.device):
            loss = -Predictions(policy, batch, temperature=1).log_probs.sum() / tokens
            loss.backward()
            losses.append(loss.item())
        line = {"step": step, "loss": sum(distributed.gather(losses)), "grad_norm": optimizer.step(step)}
        samples = [
            {"step": step, "source": example.source, "prompt": example.text, "completion": setup.decode(answer)}
            for example, (_, answer) in zip(chosen, pairs, strict=True)
        ]
        run.write(line | run.step_metrics(), samples)

    if not run.stopped:
        run.save_and_export()
        optimizer.restart(*for_grpo)
        if config.lora_rank:
            trainer.reference = frozen_copy(policy)
        else:  # in place, since a third model may not fit
            trainer.reference.load_state_dict(policy.state_dict())
