"""The same steps in both trainers: fixed lengths, a KL term, and random rewards, so that no group is flat."""

import random
import resource
import string
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from minigrpo import Config, Example, Score, Task
from minigrpo.backend.device import clock
from minigrpo.run.grpo_stage import build_trainer, timed_steps
from minigrpo.run.prepare import prepare
from minigrpo.run.settings import Choices


@dataclass(frozen=True)
class Workload:
    model: Path
    device: str
    precision: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    steps: int
    rollouts: int = 8
    beta: float = 0.04
    lora_rank: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # for minigrpo alone

    def texts(self) -> list[str]:
        """Random letters, a token each. Unlike real prompts, they have no opening in common for minigrpo to share."""
        rng = random.Random(0)
        letters = (rng.choices(string.ascii_lowercase, k=self.prompt_tokens) for _ in range(self.prompts * self.steps))
        return [" ".join(prompt) for prompt in letters]


@dataclass
class Timing:
    start_up: float = 0.0  # loading the models, without imports
    steps: list[float] = field(default_factory=list)
    sampling: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    estimated_bytes: float = 0.0


def peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class RandomReward(Task):
    def __init__(self, texts: list[str]) -> None:
        super().__init__()
        self.texts = texts

    def splits(self) -> dict[str, list[Example]]:
        return {"train": [Example(text) for text in self.texts]}

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        return [Score(random.random()) for _ in completions]


def run_minigrpo(w: Workload) -> Timing:
    timing, started = Timing(), clock()
    config = Config(
        model=str(w.model),
        device=w.device,
        precision=w.precision,
        steps=w.steps,
        prompts_per_step=w.prompts,
        rollouts_per_prompt=w.rollouts,
        max_new_tokens=w.new_tokens,
        beta=w.beta,
        lora_rank=w.lora_rank,
        eval_examples=0,
        **w.settings,
    )
    setup = prepare(Choices(config), "train", RandomReward(w.texts()))
    setup.tokenizer.stop_ids = frozenset()  # every completion runs to the limit
    timing.estimated_bytes = setup.footprint().training()
    trainer = build_trainer(setup)
    timing.start_up = (last := clock()) - started
    for step in timed_steps(trainer, first=1):
        timing.steps.append(clock() - last)
        timing.sampling.append(step.metrics["sample_seconds"])
        last = clock()
    timing.peak_bytes = peak_bytes()
    return timing


def run_trl(w: Workload, micro_batch: int, vllm: bool) -> Timing:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    timing, started = Timing(), clock()

    class Stopwatch(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = clock()
            timing.start_up = timing.start_up or self.began - started

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timing.steps.append(clock() - self.began)

    class Timed(GRPOTrainer):  # type: ignore[misc]
        def _generate(self, *arguments: Any, **options: Any) -> Any:
            began, result = clock(), super()._generate(*arguments, **options)
            timing.sampling.append(clock() - began)
            return result

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [random.random() for _ in completions]

    with tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            scratch,
            use_cpu=w.device == "cpu",
            bf16=w.precision == "bf16",
            max_steps=w.steps,
            num_generations=w.rollouts,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=w.prompts * w.rollouts // micro_batch,
            max_completion_length=w.new_tokens,
            generation_kwargs={"ignore_eos": True} if vllm else {"min_new_tokens": w.new_tokens},
            beta=w.beta,
            loss_type="grpo",
            use_bias_correction_kl=False,
            activation_checkpointing=False,
            use_vllm=vllm,
            vllm_mode="colocate",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list([{"prompt": text} for text in w.texts()])
        adapters = (
            LoraConfig(r=w.lora_rank, lora_alpha=w.lora_rank, target_modules="all-linear") if w.lora_rank else None
        )
        trainer = Timed(str(w.model), reward, settings, rows, callbacks=[Stopwatch()], peft_config=adapters)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    timing.peak_bytes = peak_bytes()
    return timing
