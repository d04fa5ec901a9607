"""The same steps in both trainers: fixed lengths, a KL term, and random rewards, so that no group is flat."""

import random
import resource
import string
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from minigrpo import cpu
from minigrpo.adapters import with_adapters
from minigrpo.backend.device import DTYPES
from minigrpo.cuda import Graphs
from minigrpo.huggingface import load_model
from minigrpo.optimizer import Optimizer, Schedule, adamw
from minigrpo.sampler import GroupSampler
from minigrpo.settings import Settings
from minigrpo.tokenizer import Tokenizer
from minigrpo.trainer import Trainer, rewards_of, sample_and_score
from minigrpo.whitening import Whitened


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
    # For minigrpo alone
    tuned: bool = False  # the whitened optimizer and the summed KL, in place of AdamW and the sampled KL
    compile: bool = False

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


def peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def clock() -> float:
    """Seconds, read once the GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def trainer_for(w: Workload) -> Trainer:
    """It is built as train.py builds it, but every completion runs to the limit."""
    dtype, budget = DTYPES[w.precision], 640 if w.device == "cpu" else 8192
    reference = load_model(w.model, w.device, dtype).requires_grad_(False)
    if w.lora_rank:
        reference = cpu.with_layers(reference, cpu.stored_in_fp16)
    policy = (
        with_adapters(reference, w.lora_rank, train_a=not w.tuned) if w.lora_rank else load_model(w.model, w.device)
    )
    sizes: dict[str, Any] = {"max_new_tokens": w.new_tokens, "token_budget": budget}
    kl = "summed" if w.tuned else "sampled"
    return Trainer(
        config=Settings(prompts_per_step=w.prompts, rollouts_per_prompt=w.rollouts, beta=w.beta, kl=kl, **sizes),
        examples=w.texts(),
        encode=Tokenizer(w.model).encode,
        score=lambda _, groups: [[random.random() for _ in group] for group in groups],
        policy=policy,
        reference=reference,
        optimizer=Optimizer(policy, Whitened if w.tuned else adamw, Schedule(3e-6), dtype=dtype),
        sampler=GroupSampler(
            model=policy, ended=lambda _: False, temperature=1, graphs=Graphs(compile=w.compile), **sizes
        ),
    )


def run_minigrpo(w: Workload) -> Timing:
    timing, started = Timing(), clock()
    trainer = trainer_for(w)
    timing.start_up = clock() - started
    for step in range(1, w.steps + 1):
        started = clock()
        groups = sample_and_score(trainer, step)
        timing.sampling.append(clock() - started)
        trainer.learn(groups, trainer.algorithm.advantages(rewards_of(groups)), step)
        timing.steps.append(clock() - started)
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
