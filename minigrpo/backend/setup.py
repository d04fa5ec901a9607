"""Joins a task, which knows only text, to a model, which knows only token ids."""

import math
import re
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from .. import cpu
from ..batch import Ids, Predictions, pack_completions
from ..config import Config, Values
from ..cuda import Graphs
from ..errors import UserError, read_json
from ..huggingface import load_model
from ..model import Architecture, Model
from ..sampler import Completions, GroupSampler
from ..task import Completion, Example, Score, Task
from ..task.loader import with_system
from ..task.scoring import checked_scores
from .device import DTYPES
from .export import CONFIG, load_adapters
from .prompts import RunTokenizer


@dataclass
class Setup:
    config: Config  # resolved
    task: Task
    base: Path  # the folder of the model that training starts from
    architecture: Architecture
    tokenizer: RunTokenizer
    derived: Values  # the settings that nobody gave
    splits: dict[str, list[Example]] = field(default_factory=dict)  # usable examples only
    left_out: dict[str, list[Example]] = field(default_factory=dict)
    longest_prompt: int = 0
    counts: Counter[Any] = field(default_factory=Counter)  # of sampled tokens and of seconds in `score`, for the log

    def with_splits(self, splits: dict[str, list[Example]]) -> "Setup":
        """A setup with these examples. A prompt that is too long is left out, never cut: the question may be last."""
        context, new_tokens = self.architecture.context, self.config.max_new_tokens
        opening = len(self.tokenizer.continuation(self.config.answer_opening))
        limit = min(self.config.max_prompt_tokens, context - new_tokens - opening)
        if limit < 1:
            raise UserError(f"--max-new-tokens {new_tokens} leaves no room in the model's context of {context}")
        setup = replace(self, splits={}, left_out={}, longest_prompt=0)
        for name, examples in splits.items():
            setup.splits[name], setup.left_out[name] = [], []
            lengths = self.tokenizer.lengths([e.messages for e in examples], limit, [e.tools for e in examples])
            for example, length in zip(examples, lengths, strict=True):
                if example.left_out:
                    setup.left_out[name].append(example)
                elif 0 < length <= limit:
                    setup.splits[name].append(example)
                    setup.longest_prompt = max(setup.longest_prompt, int(length) + opening)
                else:
                    size = f"{length} tokens" if math.isfinite(length) else f"{len(example.text)} characters"
                    size += f", over the limit of {limit}{' tokens' * math.isinf(length)} (--max-prompt-tokens)"
                    cause = f"too long: {size}. {self.task.shorter_prompts}".rstrip(". ") if length else "empty"
                    setup.left_out[name].append(replace(example, left_out=f"the prompt is {cause}"))
        return setup

    def load(self, folder: Path) -> Model:
        """A model that will not be trained."""
        return load_model(folder, self.config.device, DTYPES[self.config.precision]).requires_grad_(False)

    def load_base(self) -> Model:
        """The model that training starts from. Under adapters nothing writes to it, so it can be packed for good."""
        model = self.load(self.base)
        return cpu.with_layers(model, cpu.stored_in_fp16) if self.config.lora_rank else model

    def load_trained(self, folder: Path, base: Model | None = None) -> Model:
        """A run's model/; or `base` with the run's adapters, since merged weights are rounded."""
        adapters = folder.with_name("adapter")
        # A revision names a hub model's weights. A folder has none, and its weights have been checked by content.
        if adapters.is_dir() and read_json(adapters / CONFIG)["revision"] == self.config.revision:
            return load_adapters(base or self.load(self.base), self.base, adapters)
        return self.load(folder)

    def sampler(self, model: Model, temperature: float, longest_prompt: int = 0) -> GroupSampler:
        return GroupSampler(
            model=model,
            ended=self.tokenizer.ended,
            max_new_tokens=self.config.max_new_tokens,
            temperature=temperature,
            token_budget=self.config.token_budget,
            graphs=Graphs(longest_prompt),
            counts=self.counts,
        )

    @torch.no_grad()
    def log_probs(self, model: Model, prompt: Ids, completions: Completions) -> list[list[float]]:
        """Of each token of each completion, at the run's temperature."""
        rows: dict[int, list[float]] = {}
        for batch in pack_completions([(prompt, ids) for ids in completions], self.config.token_budget, model.device):
            rows |= zip(
                batch.completion_indices,
                Predictions(model, batch, self.config.temperature).log_probs.tolist(),
                strict=True,
            )
        return [rows[r][: len(ids)] for r, ids in enumerate(completions)]

    def encode(self, example: Example) -> Ids:
        """The answer's opening counts as prompt: it is computed once a group, and never sampled or trained on."""
        prompt = self.tokenizer.encode(example.messages, example.tools)
        return prompt + self.tokenizer.continuation(self.config.answer_opening)

    def any_example(self) -> Example:
        """A training example: a chat, if there is one."""
        return min(self.splits["train"], key=lambda example: isinstance(example.messages, str))

    def asked(self, question: str) -> Example:
        return with_system([self.task.asked(question)], self.config)[0]

    def decode(self, ids: Ids) -> Completion:
        completion = Completion(self.config.answer_opening + self.tokenizer.decode(ids))
        completion.ids = ids
        return completion

    def score(self, examples: list[Example], groups: list[Completions]) -> list[list[Score]]:
        """Scores [prompt][rollout] of completions [prompt][rollout], from one call of the task."""
        started = time.monotonic()
        repeated = [example for example, group in zip(examples, groups, strict=True) for _ in group]
        scores = iter(checked_scores(self.task, repeated, [self.decode(ids) for group in groups for ids in group]))
        self.counts["score_seconds"] += time.monotonic() - started  # type: ignore[assignment]
        return [[next(scores) for _ in group] for group in groups]

    def right_answer(self, example: Example) -> Ids:
        """The example's right answer, as the sampler would give it after the opening. Empty if there is none."""
        if not (text := self.task.right_answer(example)):
            return []
        opening = self.config.answer_opening
        rest = after_opening(opening, text)
        if opening + rest != text:
            alone, together = checked_scores(self.task, [example] * 2, [text, opening + rest])
            if alone.verdict == "correct" and together.verdict != "correct":
                return []
        ids = self.tokenizer.continuation(rest)
        is_closed = self.config.stop_text and self.config.stop_text in rest
        return ids if is_closed else ids + self.tokenizer.closing(example.messages)

    @cached_property
    def answered(self) -> list[Example]:
        """The training examples that have a right answer, short enough for the model to give."""
        return [e for e in self.splits["train"] if 0 < len(self.right_answer(e)) <= self.config.max_new_tokens]

    def causes(self, split: str) -> dict[str, int]:
        """How many of a split's rows were left out, by cause."""
        return dict(Counter(example.left_out.partition(":")[0] for example in self.left_out[split]))


def after_opening(opening: str, answer: str) -> str:
    """The answer, less its first words if the opening ends in them: "So: SELECT" and "select 1" give " 1"."""
    opened, words = re.findall(r"\w+|\W", opening.lower()), re.findall(r"\w+|\W", answer)
    for count in range(len(opened), 0, -1):
        if opened[-count:] == [word.lower() for word in words[:count]]:
            return "".join(words[count:])
    return answer
