"""Train a model with GRPO, and see whether it got better: `python train.py --task sql`.

By default, each step takes 4 prompts, samples a group of 8 completions for each, and scores them with the task's reward
function. A completion's advantage is its reward, normalised within its group. The loss is PPO's clipped objective, plus
a KL penalty to the reference model, which stays fixed. The gradient is scaled down to a norm of at most 1.

As in the paper (DeepSeekMath, arXiv 2402.03300), a step makes one update. So the ratio is 1, and PPO's clipping acts
only if `--minibatches` or `--updates-per-batch` is above 1. The default recipe departs from the paper in these ways:

- It trains LoRA adapters, and not all weights: each frozen matrix W becomes W + B A, where B and A have rank 32.
- The optimizer is not AdamW. It trains only B, and whitens the gradient: strong directions are scaled down, so that
  the weak ones are learned too (minigrpo/whitening.py).
- The learning rate warms up to 1.2e-4 in two steps, and then falls linearly to 0.
- The KL penalty is computed exactly, over the whole vocabulary, and has a weight of 0.06. The paper estimates it from
  the sampled token, with a weight of 0.04. It writes KL(policy || reference), but its estimate has the expected
  gradient of KL(reference || policy), and so that is the one computed here.
- A group whose rewards are all equal has advantages of 0, so it is skipped. In the paper its KL term still counts.

`--recipe paper` gives the paper's objective, and AdamW at a constant learning rate. `--lora-rank 0` trains all weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from minigrpo import Config, Task, cpu, distributed
from minigrpo.adapters import with_adapters
from minigrpo.backend.device import DTYPES
from minigrpo.cli import train_command
from minigrpo.cuda import Graphs
from minigrpo.grpo import ALGORITHMS, Advantages, PolicyLoss
from minigrpo.huggingface import load_model
from minigrpo.optimizer import MakeOptimizer, Optimizer, Schedule, adamw
from minigrpo.run.resampling import resampled
from minigrpo.run.results import evaluate_and_report
from minigrpo.run.run import Run
from minigrpo.run.script import Collect, Script
from minigrpo.run.starting import prepare_training
from minigrpo.run.warm import fine_tune_on_answers
from minigrpo.sampler import GroupSampler
from minigrpo.task.order import in_blocks
from minigrpo.trainer import Trainer, rewards_of, sample_and_score
from minigrpo.whitening import Whitened


def train(
    config: Config,
    task: Task | None = None,
    *,
    collect: Collect | None = None,
    advantages: Advantages | None = None,
    loss: PolicyLoss | None = None,
    optimizer: MakeOptimizer | None = None,
    state: dict[Any, Any] | None = None,
    options: dict[str, Any] | None = None,
    resume: bool = False,
    trust_state: bool = False,
    file: Path | None = None,
    command: Sequence[str] = (),
) -> Path:
    """Train, evaluate, and return the run's folder.

    `task` overrides `config.task`, and `config` overrides the YAML `file`.
    `collect`, `advantages`, `loss` and `optimizer` replace parts of GRPO. A script that gives them can keep its data
    between steps in `state`, and declare its own flags in `options`. docs/hacking.md shows each in use.
    `resume` continues the run in `config.out`, and `trust_state` lets it unpickle a `state` that someone else saved.
    `command` is the command line that a stopped run prints in its hint on how to resume.
    """
    # 1. Resolve the settings. `setup` gets the task, its examples and the tokenizer. Bad input fails here, at once.
    script = Script(collect, advantages, loss, optimizer, state, options or {}, loop=Path(__file__))
    setup, resumed_run = prepare_training(config, file, task, script, resume, trust_state)
    config = setup.config

    # 2. Load the base model, which is the reference. The policy starts out equal to it.
    dtype = DTYPES[config.precision]
    reference = load_model(setup.base, config.device, dtype).requires_grad_(False)
    if config.lora_rank:
        reference = cpu.with_layers(reference, cpu.stored_in_fp16)  # faster, and done only where fp16 loses nothing
        policy = with_adapters(reference, config.lora_rank, config.seed, train_a=config.update_rule != "whitened")
    else:
        policy = load_model(setup.base, config.device)  # in fp32; `Optimizer` casts it to `dtype`

    # 3. Build the trainer. The `checked_` functions call a script's own, and check the form of what those return.
    # Unless the user gave them, the settings already hold the algorithm's own clip bounds.
    algorithm = replace(ALGORITHMS[config.algorithm], clip_low=config.clip_low, clip_high=config.clip_high)
    if advantages:
        algorithm = replace(algorithm, advantages=script.checked_advantages)
    if loss:
        algorithm = replace(algorithm, policy_loss=script.checked_loss)
    collect_groups = partial(script.checked_groups, setup) if collect else sample_and_score
    our_optimizer = partial(Whitened if config.update_rule == "whitened" else adamw, weight_decay=config.weight_decay)
    last_step = config.steps if config.schedule == "linear" else None
    schedule = Schedule(peak=config.learning_rate, warmup_steps=config.warmup_steps, last_step=last_step)
    trainer = Trainer(
        config=config,
        algorithm=algorithm,
        examples=setup.splits["train"],
        rearrange=partial(in_blocks, config.prompts_per_topic),  # keeps prompts that share a prefix together
        encode=setup.encode,
        score=setup.score,
        policy=policy,
        reference=reference,
        optimizer=Optimizer(policy, optimizer or our_optimizer, schedule, config.max_grad_norm, dtype),
        sampler=GroupSampler(
            model=policy,
            ended=setup.tokenizer.ended,
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature,
            token_budget=config.token_budget,
            graphs=Graphs(setup.longest_prompt, config.compile),  # used only on a GPU
            counts=setup.counts,  # lets the log count the sampled tokens
        ),
    )

    # 4. Train. `Run` opens or resumes the run's folder. At the end, even after an error, it saves and exports.
    with Run(setup, trainer.optimizer, script, resumed_run, command) as run:
        if config.warm_start:  # supervised fine-tuning (SFT) on right answers; the result becomes the reference
            fine_tune_on_answers(setup, trainer, our_optimizer, run)

        for step in run.steps():  # starts after the last saved step, and ends early on Ctrl-C
            groups = collect_groups(trainer, step)  # sample a group of completions for each prompt, and score them
            if config.resample:  # replace the groups whose rewards are all equal, as DAPO does
                groups = resampled(groups, config.resample, collect_groups, trainer, step)
            groups = distributed.gather(groups)  # under torchrun, every process gets all the groups
            group_advantages = algorithm.advantages(rewards_of(groups))  # [groups, rollouts]
            metrics = trainer.learn(groups, group_advantages, step)  # the loss, its gradient, and an optimizer step
            run.log(step, groups, group_advantages, metrics)

    # 5. Compare the exported model with the base model on held-out examples, and write report.html.
    del trainer, policy, reference  # evaluation needs their memory
    if distributed.rank() == 0:
        evaluate_and_report(setup, run.record, run.finished)
    script.restore_options()
    return run.record.run


if __name__ == "__main__":
    raise SystemExit(train_command(train=train))
