"""Turns a config into what training and evaluation both start from. Mistakes surface here, before any weight loads."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from .checkpoint import load_model, locate, read_architecture
from .config import Config
from .device import DTYPES, best_precision, choose_device
from .errors import UserError, unknown
from .grpo import ALGORITHMS
from .model import Model
from .scoring import checked_scores
from .task import Completion, Example, Score, Task, task_file
from .tokenizer import Tokenizer


@dataclass
class Setup:
    config: Config  # with nothing left to fill in
    task: Task
    base: Path  # the folder of the model that training starts from
    tokenizer: Tokenizer
    splits: dict[str, list[Example]]  # usable examples only
    left_out: dict[str, list[Example]]
    longest_prompt: int = 0

    def load(self, folder: Path) -> Model:
        """A model that will not be trained."""
        return load_model(folder, self.config.device, DTYPES[self.config.precision]).requires_grad_(False)

    def encode(self, example: Example) -> list[int]:
        return self.tokenizer.encode(example.messages)

    def decode(self, ids: list[int]) -> Completion:
        completion = Completion(self.tokenizer.decode(ids))
        completion.ids = ids
        return completion

    def score(self, examples: list[Example], groups: list[list[list[int]]]) -> list[list[Score]]:
        """Scores [prompt][rollout] of completions [prompt][rollout], from one call of the task."""
        repeated = [example for example, group in zip(examples, groups, strict=True) for _ in group]
        scores = iter(checked_scores(self.task, repeated, [self.decode(ids) for group in groups for ids in group]))
        return [[next(scores) for _ in group] for group in groups]

    def causes(self, split: str) -> dict[str, int]:
        """How many of a split's rows were left out, by cause."""
        return dict(Counter(example.left_out.partition(":")[0] for example in self.left_out[split]))


def prepare(config: Config, task: Task, splits: dict[str, list[Example]]) -> Setup:
    config = resolve(config, task)
    base = locate(config.model, config.revision)
    if not Path(config.model).is_dir():
        config.revision = base.name
    context = read_architecture(base).context
    limit = min(config.max_prompt_tokens, context - config.max_new_tokens)
    if limit < 1:
        raise UserError(f"--max-new-tokens {config.max_new_tokens} leaves no room in the model's context of {context}")
    setup = Setup(config, task, base, Tokenizer(base, config.template_arguments), {}, {})
    for name, examples in splits.items():
        setup.splits[name], setup.left_out[name] = [], []
        for example, length in zip(
            examples, setup.tokenizer.lengths([e.messages for e in examples], limit), strict=True
        ):
            if not example.left_out and not 0 < length <= limit:  # never cut: the question may come last
                cause = f"too long: over the limit of {limit} tokens (--max-prompt-tokens)" if length else "empty"
                example = replace(example, left_out=f"the prompt is {cause}")
            (setup.left_out if example.left_out else setup.splits)[name].append(example)
            if not example.left_out:
                setup.longest_prompt = max(setup.longest_prompt, length)
    return setup


def resolve(config: Config, task: Task) -> Config:
    """The config with the task's, the algorithm's and the device's defaults filled in, and its paths absolute."""
    if config.algorithm not in ALGORITHMS:
        raise unknown("--algorithm", config.algorithm, ALGORITHMS)
    algorithm, device = ALGORITHMS[config.algorithm], choose_device(config.device)
    precision = config.precision or best_precision(device)
    defaults: dict[str, Any] = {
        "task": config.reward.get("parser"),
        "learning_rate": (precision == "fp32" and task.fp32_learning_rate) or task.learning_rate,
        "max_new_tokens": task.max_new_tokens,
        "clip_low": algorithm.clip_low,
        "clip_high": algorithm.clip_high,
        "device": str(device),
        "precision": precision,
        "prompts_per_step": task.cpu_prompts_per_step if device == torch.device("cpu") else 16,
        "token_budget": {"cuda": 8192, "mps": 2048, "cpu": 640}[device.type],
    }
    config = replace(config, **{key: value for key, value in defaults.items() if getattr(config, key) is None})
    for key in ("model", "data", "eval_data", "db", "general"):
        setattr(config, key, absolute(getattr(config, key)))
    if config.task and (path := task_file(config.task)):
        config.task = str(path.absolute())
    # A bare word may be both an option's value and the name of a folder, so only names with a dot count as files.
    config.reward = {key: absolute(value) if "." in str(value) else value for key, value in config.reward.items()}
    return config


def absolute(value: Any) -> Any:
    """Text that names a file, alone or as FILE:NAME, made to name it from any folder."""
    if isinstance(value, list):
        return [absolute(item) for item in value]
    if isinstance(value, str) and any(map(os.path.exists, (value, value.rpartition(":")[0]))):
        return os.path.abspath(value)
    return value
