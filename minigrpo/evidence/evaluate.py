"""Has the base and the trained model answer the same held-out rows."""

import hashlib
import json
import random
from dataclasses import replace
from itertools import compress, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ..backend.files import read_lines, write_atomically, write_lines
from ..backend.memory import activations_per_token
from ..backend.prompts import RunTokenizer
from ..backend.setup import Setup
from ..batch import Ids, Predictions, pack_completions
from ..errors import say
from ..model import Model
from ..sampler import Completions
from ..task import Example, Score
from ..task.scoring import means, top_answer_share
from .audit import best_constant
from .comparison import both_correct, change, describe
from .general import GeneralAbility
from .record import Record, fingerprint
from .retry import RETRIES, checked_answers, vote
from .stats import interval
from .tables import RETRY, is_logarithm

Groups = list[Completions]  # one for each prompt
BATCH = 256  # completions that are sampled together, at most
KL_ROWS = 32  # of the general items, evenly spread; the KL takes two more passes over each


class Evaluation:
    """Evaluates on at most `rows` rows of each split."""

    def __init__(self, setup: Setup, rows: int | None) -> None:
        self.setup, self.rows = setup, rows
        self.folder: Path | None = None
        self.trained_on: set[str] = set()
        config, self.general = setup.config, None
        if config.general != "none" and setup.tokenizer.template:
            task = GeneralAbility(replace(config, columns={}))
            config = replace(config, max_new_tokens=task.max_new_tokens, samples=0, retry=False)
            config = replace(config, answer_opening="", stop_text="")
            tokenizer = RunTokenizer(setup.base, config)
            self.general = replace(setup, config=config, task=task, tokenizer=tokenizer).with_splits(task.splits())

    def run(self, folder: Path | None, record: Record | None) -> dict[str, Any]:
        """Figures for the base model, alone or beside that of a run. A `folder` gets them and the answers."""
        setup, self.folder = self.setup, folder
        if record:  # its list of prompts may be gone, or may have been written anew by a resume
            self.trained_on = {*record.prompts, *map(fingerprint, {line["prompt"] for line in record.samples()})}
        models = {"before": setup.load_base()}
        if record:
            trained = setup.load_trained(record.model, models["before"])
            if setup.config.warm_start:
                moved = setup.config.steps or any(read_lines(record.run / "metrics.jsonl"))
                warm = record.run / "warm" / "model"
                models["warm"] = setup.load_trained(warm, models["before"]) if moved else trained
            models["after"] = trained
        answers: list[dict[str, Any]] = []
        held_out = [name for name in setup.splits if name != "train"]
        results: dict[str, Any] = {"model": setup.config.model, "eval_data": setup.config.eval_data}
        results["splits"] = {name: self.split(setup, name, models, answers) for name in held_out}
        if self.general:
            results["general"] = self.split(self.general, "general", models, answers)
        if self.folder:
            text = json.dumps(results, indent=2)
            set_aside(self.folder, unless=text)
            write_lines(self.folder / "answers.jsonl", answers)
            write_atomically(self.folder / "eval.json", text)
        return results

    def test_metrics(self, model: Model) -> dict[str, float]:
        """The periodic evaluation of --eval-every, for a step's line of metrics."""
        if not (examples := self.chosen(self.setup, "test")):
            return {}
        scores = self.setup.score(examples, generate(self.setup, model, examples, 0, "test"))
        return {f"eval_{name}": value for name, value in means([group[0] for group in scores]).items()}

    def chosen(self, setup: Setup, name: str) -> list[Example]:
        """The same rows whatever the run's seed, and a larger choice includes a smaller."""
        examples = setup.splits.get(name, [])
        order = random.Random(0).sample(range(len(examples)), len(examples))
        return [examples[index] for index in sorted(order[: self.rows])]

    def split(self, setup: Setup, name: str, models: dict[str, Model], answers: list[dict[str, Any]]) -> dict[str, Any]:
        """One split's figures. Adds its rows to `answers`."""
        examples, samples = self.chosen(setup, name), setup.config.samples
        result: dict[str, Any] = {"rows": len(examples), "left_out": setup.causes(name), "intervals": {}}
        if not examples:
            return result
        lines: list[dict[str, Any]] = [{"split": name, "source": e.source, "prompt": e.text} for e in examples]
        if seen := [e.source for e in examples if fingerprint(e.text) in self.trained_on]:
            result["trained_on"] = seen
        scores: dict[str, list[Score]] = {}
        for side, model in models.items():
            draw = self.remembered if side == "before" else generate
            if side != "after" or model is not models.get("warm"):  # a warm start alone has answered already
                groups = draw(setup, model, examples, 0, f"{name}, {side}")
            texts = [setup.decode(group[0]) for group in groups]
            scores[side] = [group[0] for group in setup.score(examples, groups)]
            result[side], result["intervals"][side] = describe(scores[side], setup.task.batch_metrics)
            result[side]["top_answer_share"] = top_answer_share(scores[side], texts)
            for line, text, s in zip(lines, texts, scores[side], strict=True):
                line[side] = {"completion": text, "reward": s.reward, "verdict": s.verdict, "reason": s.reason}
                line[side] |= {} if s.graded else {"graded": False}
                line[side] |= {key: value for key, value in s.metrics.items() if is_logarithm(key)}
            graded = [score.graded for score in scores[side]]
            if setup.config.retry and "accuracy" in result[side]:
                right = retried(setup, model, examples, groups, scores[side], f"{name}, {side}, retries")
                right = list(compress(right, graded))
                result[side][RETRY], result["intervals"][side][RETRY] = sum(right) / len(right), interval(right)
            if samples and "accuracy" in result[side]:
                tries = setup.score(examples, draw(setup, model, examples, samples, f"{name}, {side}, sampled"))
                passed, key = [any(s.right for s in group) for group in compress(tries, graded)], f"pass@{samples}"
                result[side][key], result["intervals"][side][key] = sum(passed) / len(passed), interval(passed)
        if "after" in models:
            before, after = scores["before"], scores["after"]
            result["change"], result["both_correct"] = change(before, after), both_correct(before, after)
            if warm := scores.get("warm"):
                result["warm_change"], result["grpo_change"] = change(before, warm), change(warm, after)
            if setup is self.general:  # `groups` are now the trained model's
                some = np.linspace(0, len(examples) - 1, min(KL_ROWS, len(examples)), dtype=int)
                pairs = [(setup.encode(examples[n]), groups[n][0]) for n in some]
                result["kl"] = mean_kl(models["after"], models["before"], pairs, setup.config.token_budget)
        if constant := best_constant(setup.task, examples):
            result["constant_answer"], result["constant"] = constant[0], means(constant[1])
        answers += lines
        return result

    def remembered(self, setup: Setup, model: Model, examples: list[Example], samples: int, label: str) -> Groups:
        """`generate` for the base model, whose answers are kept in the folder and never generated twice."""
        if self.folder is None:
            return generate(setup, model, examples, samples, label)
        c, path = setup.config, self.folder / "base_answers.jsonl"
        weights = c.revision or max(file.stat().st_mtime_ns for file in setup.base.glob("*.safetensors"))
        how: tuple[object, ...]
        how = (c.model, weights, c.precision, c.max_new_tokens, samples and (samples, c.temperature, c.seed))
        how += (c.stop_text,) * bool(c.stop_text)
        keys = [hashlib.sha256(repr((how, setup.encode(example))).encode()).hexdigest()[:24] for example in examples]
        known = {line["key"]: line["ids"] for line in read_lines(path)}
        if missing := {key: example for key, example in zip(keys, examples, strict=True) if key not in known}:
            known |= zip(missing, generate(setup, model, list(missing.values()), samples, label), strict=True)
            write_lines(path, ({"key": key, "ids": ids} for key, ids in known.items()))
        return [known[key] for key in keys]


def set_aside(folder: Path, unless: str = "") -> None:
    """Keep a folder's figures as eval.N.json and answers.N.jsonl, `unless` they are that very text."""
    figures = folder / "eval.json"
    if figures.exists() and figures.read_text(encoding="utf-8") != unless:
        number = next(n for n in count(1) if not (folder / f"eval.{n}.json").exists())
        for path in filter(Path.exists, (folder / "answers.jsonl", figures)):
            path.replace(path.with_stem(f"{path.stem}.{number}"))
        say(f"the earlier figures are kept in {folder / f'eval.{number}.json'}")


def retried(
    setup: Setup, model: Model, examples: list[Example], greedy: Groups, scores: list[Score], label: str
) -> list[bool]:
    """For each row, whether --ask's way of answering gets it right."""
    answers = checked_answers(setup, examples, [group[0] for group in greedy])
    right = [answer.ok and score.right for answer, score in zip(answers, scores, strict=True)]
    failed = [n for n, answer in enumerate(answers) if not answer.ok]
    groups = generate(setup, model, [examples[n] for n in failed], RETRIES, label) if failed else []
    for n, group in zip(failed, groups, strict=True):
        if voted := vote(setup, examples[n], group):
            right[n] = setup.score([examples[n]], [[voted[0]]])[0][0].right
    return right


def generate(setup: Setup, model: Model, examples: list[Example], samples: int, label: str) -> Groups:
    """`samples` completions of each example, or with 0 the greedy one."""
    c, rollouts = setup.config, max(samples, 1)
    prompts = [setup.encode(example) for example in examples]
    longest = max(map(len, prompts))
    sampler = setup.sampler(model, c.temperature if samples else 0.0, longest_prompt=longest)
    a = setup.architecture  # the KV cache may take as much memory as the activations of a training pass
    cached_tokens = c.token_budget * activations_per_token(a) // (2 * a.layers * a.kv_heads * a.head_width)
    size = max(1, min(BATCH // rollouts, cached_tokens // (longest + rollouts * c.max_new_tokens)))
    distinct = sorted(set(map(tuple, prompts)))  # prompts that begin alike are prefilled together
    groups: dict[tuple[int, ...], Completions] = {}
    with tqdm(total=len(distinct), desc=label, unit="row", leave=False) as bar:
        for start in range(0, len(distinct), size):
            part = distinct[start : start + size]
            groups.update(zip(part, sampler(list(map(list, part)), rollouts, (c.seed, 0, 0, start + 1)), strict=True))
            bar.update(len(part))
    return [groups[tuple(prompt)] for prompt in prompts]


@torch.no_grad()
def mean_kl(trained: Model, base: Model, pairs: list[tuple[Ids, Ids]], token_budget: int) -> float:
    """KL(trained || base) over the whole vocabulary, averaged over the answers' tokens in (prompt, answer) pairs."""
    total = 0.0
    for batch in tqdm(pack_completions(pairs, token_budget, base.device), desc="KL", leave=False):
        total += float(Predictions(base, batch, 1.0).log_probs_and_kl(Predictions(trained, batch, 1.0))[1].sum())
    return total / sum(len(answer) for _, answer in pairs)
