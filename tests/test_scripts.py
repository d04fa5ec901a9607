"""What a script brings to a run: its optimiser, state and options, and the record of its code."""

import json
import random
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, lines, outcome, recorded

from minigrpo import UserError, cli, train
from minigrpo.evidence import source
from minigrpo.evidence.pooling import pooled
from minigrpo.evidence.source import described
from minigrpo.task.functions import RewardFunctions
from minigrpo.task.user_code import import_file
from minigrpo.trainer import sample_and_score


def two_rates(weights, rate):
    return torch.optim.NAdam([{"params": weights[:1], "lr": 3 * rate}, {"params": weights[1:]}], rate)


class Counting(torch.optim.SGD):
    """It keeps a plain number in its group, as optimisers that tune their own rate do."""

    def step(self):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        group["lr"] *= group["count"]
        super().step()


@pytest.mark.parametrize(("optimizer", "more"), [(Counting, {}), (two_rates, {"warm_start": 1, "lora_rank": 2})])
def test_an_optimiser_of_your_own_resumes_exactly(config, tmp_path, optimizer, more):
    short = partial(config, task=ROOT / "tests" / "rare.py", warmup_steps=3, **more)
    straight = train(short(steps=3, out=tmp_path / "straight"), optimizer=optimizer)
    run = train(short(steps=2, save_every=1), optimizer=optimizer)
    assert outcome(train(short(steps=3), optimizer=optimizer, resume=True)) == outcome(straight)
    (own,) = (run / "checkpoint").glob("own-*")
    own.write_bytes(own.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"own-3\.pt is damaged"):
        train(short(steps=4), optimizer=optimizer, resume=True)


def test_the_schedule_scales_each_of_an_optimisers_rates(config):
    made = []
    short = config(steps=1, warmup_steps=4, learning_rate=0.01)
    train(short, optimizer=lambda weights, rate: made.append(two_rates(weights, rate)) or made[-1])
    assert [group["lr"] for group in made[-1].param_groups] == pytest.approx([0.0075, 0.0025])


def test_a_state_is_saved_as_the_last_whole_step_left_it(config, monkeypatch):
    state, mended = {"steps": []}, []

    def collect(setup, trainer, step):
        state["steps"].append(step)
        return [] if step == 3 and not mended else sample_and_score(trainer, step)

    with pytest.raises(UserError, match="saved after step 2"):
        train(config(), collect=collect, state=state)
    mended.append(True)
    train(config(), collect=collect, state=state, resume=True)
    assert state == {"steps": [1, 2, 3, 4]}
    with pytest.raises(UserError, match="its own `state=`"):
        train(config(), collect=collect, resume=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="with 1 of them"):
        train(config(), collect=collect, state=state, resume=True)


def test_memory_that_is_kept_outside_the_state_is_named(config, capsys):
    state, history, fixed, rng = {"calls": 0}, [], torch.ones(1), random.Random(0)

    def advantages(rewards):
        state["calls"] += 1
        history.append(rng.random())
        return rewards * fixed

    train(config(steps=1), advantages=advantages, state=state)
    assert re.findall(r"`(\w+)` changes as the run goes", capsys.readouterr().err) == ["history", "rng"]


def test_a_state_that_cannot_be_saved_is_refused_at_once(config, tmp_path):
    with pytest.raises(UserError, match="pickle cannot save"):
        train(config(), state={"rule": lambda: 0})
    history = []
    with pytest.raises(UserError, match=r"use state\['seen'\] in place of `history`"):
        train(config(), advantages=lambda rewards: history.append(0) or rewards, state={"seen": history})
    assert not (tmp_path / "run").exists()


def noisy(rewards):
    return rewards * random.random() + np.random.rand() + torch.rand(rewards.shape)


def test_a_script_that_draws_from_the_global_generators_resumes_exactly(config, tmp_path):
    train(config(steps=1), advantages=noisy)
    straight = train(config(steps=2, out=tmp_path / "straight"), advantages=noisy)
    assert outcome(train(config(steps=2), advantages=noisy, resume=True)) == outcome(straight)


def test_a_scripts_options_are_flags_that_the_run_records_and_keeps(commands, config, capsys, tmp_path):
    def run(*flags):
        seen = {}
        script = {"advantages": lambda rewards: seen.update(options) or rewards, "options": options}
        return cli.train_command(list(map(str, flags)), **script), seen

    options = {"bonus": 0.5, "twice": False, "kind": "a"}
    out, wanted = tmp_path / "run", {"bonus": 2.0, "twice": True, "kind": "a"}
    usual = [
        f"--{key}={value}".replace("_", "-", key.count("_"))
        for key, value in vars(config(steps=1)).items()
        if value != {}
    ]
    assert run(*usual, "--bonus", 2, "--twice") == (0, wanted) and recorded(out)["options"] == wanted
    assert run("--resume", out, "--steps", 2) == (0, wanted) and options["bonus"] == 0.5
    assert run("--resume", out, "--bonus", 3)[0] == 2 and "cannot change --options" in capsys.readouterr().err
    assert run(*usual, "--bonus", "much")[0] == 2 and "--bonus must be a number" in capsys.readouterr().err
    assert "belongs to a script" in commands.train("--config", out / "config.yaml").err
    assert cli.train_command([], options={"beta": 1}) == 2 and "rename it" in capsys.readouterr().err


IDEA = """
import argparse, dataclasses, enum, functools, re
import numpy as np
SCALE, KEY, SEEN, seed = 2.0, "sk-secret", [], 0
if True:
    LEVELS = {"first": [seed * 0 + 11], "header": "Bearer sk-secret"}
ARGS = argparse.Namespace(shift=0.5, resume=False)
Mode = enum.Enum("Mode", "soft hard")
OTHERS = (Mode.soft, re.compile("a+"), np.float32(12), np.array([13]), {"by": lambda x: x - 14})

@functools.cache
def helper(x):
    return x + 1

def shifted(x, args):
    return x + args.shift

@dataclasses.dataclass(slots=True)
class Scaled:
    _WEIGHTS = [15]
    by: list
    unread: int
    def __call__(self, rewards, more):
        return rewards * self.by[0]

def enclosing(held):
    return lambda: held

inner, closure = functools.partial(Scaled([3], 17), more={"a": 18}), enclosing([19])

def idea(rewards, power=1):
    "A docstring."
    SEEN.append(seed := (KEY, OTHERS, closure))  # a comment
    return shifted(inner(rewards), ARGS) ** power * SCALE * helper(LEVELS["first"][0] + len(seed))
"""
EDITS = ["2.0>2.5", "0.5>0.6", "x + 1>x + 2", "* self>/ self", "[3]>[4]", "r=1>r=2", "sk->pk-", ".soft>.hard", "a+>b+"]
EDITS += [f"{number}>0" for number in (11, 12, 13, 14, 15, 18, 19)]


def idea(tmp_path, old="", new=""):
    path = tmp_path / f"idea_{len(list(tmp_path.glob('*.py')))}.py"
    assert old in IDEA
    path.write_text(IDEA.replace(old, new))
    return import_file(path).idea


@pytest.mark.parametrize("edit", EDITS)
def test_a_function_differs_if_anything_of_the_users_that_it_uses_does(tmp_path, edit):
    assert described(idea(tmp_path)) != described(idea(tmp_path, *edit.split(">")))


def test_a_function_is_the_same_whatever_else_its_file_does(tmp_path):
    first = idea(tmp_path)
    before = described(first)
    first(1)
    edits = [("a comment", "\n"), ("resume=False", "resume=True"), ("[], 0", "[], 1"), ("17", "0"), ("A doc", "")]
    assert all(described(other) == before for other in [first, *(idea(tmp_path, *edit) for edit in edits)])
    assert before["name"] == "idea" and "SCALE * helper" in before["source"] and "secret" not in before["source"]


def test_a_function_that_has_no_file_is_known_by_its_code():
    first, same, other = (eval(f"lambda rewards: [r * {n} for r in rewards]") for n in (2, 2, 3))
    assert described(first) == described(same) != described(other)


def test_a_resume_with_another_function_is_refused(config, tmp_path):
    train(config(steps=1), advantages=idea(tmp_path))
    with pytest.raises(UserError, match="`advantages=` has changed"):
        train(config(), advantages=idea(tmp_path, "2.0", "2.5"), resume=True)
    with pytest.raises(UserError, match="began with no `optimizer=`"):
        train(config(), advantages=idea(tmp_path), optimizer=Counting, resume=True)
    assert len(lines(train(config(), advantages=idea(tmp_path), resume=True) / "metrics.jsonl")) == 4


@pytest.fixture
def edit_core(monkeypatch):
    def edit():
        monkeypatch.setitem(source.CORE, "sampler.py", source.CORE["sampler.py"].replace("== 0", "<= 0"))

    return edit


def test_a_resume_after_an_edit_to_the_reward_or_the_core_says_so_and_goes_on(commands, config, tmp_path, edit_core):
    task = shutil.copy(ROOT / "tests" / "toy.py", tmp_path / "mended.py")
    run = train(config(task=task, steps=1))
    assert "warning" not in commands.train("--resume", run, "--steps", 2).err
    task.write_text(task.read_text().replace("> 0.8", "> 0.75"))
    edit_core()
    assert "the reward, sampler.py changed after step 2" in commands.train("--resume", run, "--steps", 3).err
    first, second = json.loads((run / "source.json").read_text())
    assert (first["step"], second["step"]) == (1, 3) and "> 0.75" in second["reward"][0]["source"]
    assert first["core"]["sampler.py"] == (ROOT / "minigrpo" / "sampler.py").read_text()
    (run / "source.json").unlink()
    assert "recorded no source" in commands.train("--resume", run, "--steps", 4).err
    assert len(lines(run / "metrics.jsonl")) == 4


def test_runs_are_pooled_only_if_the_same_code_made_them(config, tmp_path, edit_core):
    def run(seed, label=None, **script):
        return train(config(steps=1, seed=seed, label=label, eval_examples=1, out=tmp_path / str(seed)), **script)

    runs = [run(0), run(1), run(2, "named"), run(3, advantages=idea(tmp_path)), run(4, advantages=idea(tmp_path))]
    runs.append(run(5, advantages=idea(tmp_path, "2.0", "2.5")))
    edit_core()
    runs.append(run(6))
    pools = pooled(runs)
    assert [[run.seed for run in pool] for pool in pools.values()] == [[0, 1], [2], [3, 4], [5], [6]]
    assert list(pools)[1] == "named" and list(pooled([runs[0], runs[3]])) == ["own=default", "own=idea"]


def test_runs_are_not_ranked_by_rewards_that_were_written_differently(commands, config, tmp_path):
    def run(name, function):
        short = config(task=None, data=[{"prompt": "a"}], eval_data=[{"prompt": "b"}], steps=1, eval_examples=1)
        return train(replace(short, out=tmp_path / name), RewardFunctions(short, function))

    once = run("once", lambda completions, **_: [1.0] * len(completions))
    twice = run("twice", lambda completions, **_: [2.0] * len(completions))
    assert "not ranked" in commands.eval(once, twice, "--out", tmp_path).out


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ({"advantages": lambda rewards: rewards.mean(-1)}, "rewards' shape"),
        ({"loss": lambda tokens, *_: -tokens.policy}, "whether it was clipped"),
        ({"loss": lambda tokens, *_: (-tokens.policy.sum(-1), tokens.mask)}, "each token's loss"),
    ],
)
def test_a_function_that_returns_the_wrong_form_is_told_the_right_one(config, script, named):
    with pytest.raises(UserError, match=named):
        train(config(), **script)


def test_a_setting_that_is_lacking_or_no_longer_known_breaks_no_comparison(commands, config, tmp_path):
    short = config(steps=1, eval_examples=2)
    runs = [train(replace(short, seed=seed, out=tmp_path / str(seed))) for seed in range(3)]
    for run, new in zip(runs[1:], ["", "weight_decay: 0.0\nstratified: true\n"], strict=True):
        (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("weight_decay: 0.0\n", new))
    assert {name: len(pool) for name, pool in pooled(runs).items()} == {"stratified=default": 2, "stratified=True": 1}
    result = commands.eval(*runs, "--out", tmp_path)
    assert result.status == 0 and "not ranked" not in result.out


def test_a_run_ends_at_its_limit_of_sampled_tokens_and_is_pooled_whatever_its_steps(config, tmp_path):
    run = train(config(steps=1, max_sampled_tokens=400, eval_examples=1))
    train(config(steps=50, max_sampled_tokens=400, eval_examples=1), resume=True)
    tokens = [line["sampled_tokens"] for line in lines(run / "metrics.jsonl")]
    assert sum(tokens[:-1]) < 400 <= sum(tokens) and (run / "eval.json").exists()
    assert tokens == [32 * line["completion_length"] for line in lines(run / "metrics.jsonl")]
    assert pooled([run]).popitem()[1][0].settings.get("steps") is None
