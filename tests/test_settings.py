"""The settings that a run resolves: what its task sees, and whose clip bounds apply."""

import json
from dataclasses import replace

import pytest
from helpers import recorded, write_rows
from toy import Letters

from minigrpo import Config, load_task, train

SPY = """
import json, minigrpo
class Spy(minigrpo.Task):
    max_new_tokens = 3
    def __init__(self, config):
        super().__init__(config)
        self.note(config)
    def note(self, c):
        print(json.dumps([c.max_new_tokens, c.learning_rate, c.clip_high, c.device, c.prompts_per_step]))
    def splits(self):
        self.note(self.config)
        return {"train": [minigrpo.Example("a")]}
    def score(self, examples, completions):
        self.note(self.config)
        return [len(text) / self.config.max_new_tokens for text in completions]
"""


def test_a_task_sees_the_same_resolved_settings_on_a_first_run_and_on_a_resume(commands, tiny, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    flags = ["--task", tmp_path / "spy.py", "--model", tiny, "--device", "cpu", "--eval-examples", 0]
    first = commands.train(*flags, "--steps", 1, "--out", tmp_path / "run")
    resumed = commands.train("--resume", tmp_path / "run", "--steps", 2)
    assert first.out.splitlines() == resumed.out.splitlines() == [json.dumps([3, 1.2e-4, 0.2, "cpu", 4])] * 3
    assert "inconclusive" in commands.eval(*flags, "--audit").out


def test_a_task_built_in_python_sees_each_runs_settings_and_keeps_its_own_data(config, tmp_path):
    seen = set()

    class Spy(Letters):
        def score(self, examples, completions):
            seen.add((self.config.max_new_tokens, examples[0].text))
            return super().score(examples, completions)

    task = Spy(config(data=write_rows(tmp_path / "rows.jsonl", [{"prompt": "mine"}])))
    run = train(config(steps=1), task)
    train(config(steps=1, max_new_tokens=2, out=tmp_path / "other"), task)
    assert seen == {(6, "mine"), (2, "mine")} and recorded(run)["data"] == str(tmp_path / "rows.jsonl")


def test_a_copy_or_an_edit_of_a_config_chooses_only_what_it_changes():
    def rank(config):
        return load_task(config).config.lora_rank

    config = Config(task="sql")
    assert (config.lora_rank, rank(replace(config, seed=1)), rank(replace(config, lora_rank=0))) == (None, 32, 0)
    config.lora_rank = 0
    assert rank(config) == 0


def test_clip_bounds_follow_an_algorithm_that_is_edited_in_a_record_unless_they_were_chosen(config, tmp_path):
    record = (train(config(steps=1, clip_low=0.1)) / "config.yaml").read_text()
    (tmp_path / "copy.yaml").write_text(record.replace("algorithm: grpo", "algorithm: cispo"))
    copy = recorded(train(Config(out=tmp_path / "copy"), file=tmp_path / "copy.yaml"))
    assert (copy["algorithm"], copy["clip_low"], copy["clip_high"]) == ("cispo", 0.1, 5)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"algorithm": "cispo", "clip_high": 0.2, "updates_per_batch": 2}, "cispo caps the ratio"),
        ({"algorithm": "gspo"}, "gspo's clipping cannot act"),
        ({"algorithm": "cispo"}, "cispo's clipping cannot act"),
        ({"algorithm": "gspo", "updates_per_batch": 2}, ""),
        ({"algorithm": "dr_grpo"}, ""),
    ],
)
def test_a_run_warns_of_clipping_that_is_not_its_algorithms(config, capsys, settings, warning):
    train(config(steps=1, **settings))
    said = capsys.readouterr().err
    assert warning in said and said.count("warning:") == bool(warning)


def test_a_runs_config_derives_again_what_nobody_gave_but_keeps_what_was_edited(commands, config, tmp_path):
    run = train(config(steps=1, recipe=None, lora_rank=2))
    assert (recorded(run)["update_rule"], recorded(run)["learning_rate"]) == ("whitened", 1.2e-4)
    commands.train("--config", run / "config.yaml", "--lora-rank", 0, "--out", tmp_path / "all")
    assert (recorded(tmp_path / "all")["update_rule"], recorded(tmp_path / "all")["learning_rate"]) == ("adamw", 0.01)
    edited = (run / "config.yaml").read_text().replace("\nlearning_rate: 0.00012", "\nlearning_rate: 0.003")
    (tmp_path / "copy.yaml").write_text(edited)
    assert recorded(train(Config(out=tmp_path / "copy"), file=tmp_path / "copy.yaml"))["learning_rate"] == 0.003
