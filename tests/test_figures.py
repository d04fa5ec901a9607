"""No false figure: what is held out, which weights a figure is for, intervals, and what a resume must refuse."""

import json
import os
import py_compile
import re
import shutil
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path
from unittest import mock

import pytest
from helpers import TOY, lines, outcome, recorded, write_rows
from sql_helpers import database

from minigrpo import Config, UserError, load_task, train
from minigrpo.backend import files
from minigrpo.run import prepare
from minigrpo.run.run import Run
from minigrpo.task.functions import RewardFunctions

TABLE = "CREATE TABLE t (x); INSERT INTO t VALUES (1), (2);"


@pytest.mark.parametrize("seed", range(3))
def test_near_copies_and_rows_of_one_reference_stay_on_one_side(tmp_path, seed):
    rows = []
    for n in range(20):
        query = f"SELECT x + {n} FROM t"
        rows += [
            {"question": f"What's sum {n}?", "query": query},
            {"question": f"Add {n}", "query": f"{query.lower()};"},
        ]
        rows.append({"question": f" WHAT’S  sum {n} !", "query": f"SELECT {n} + x FROM t"})  # noqa: RUF001
        rows[-3:] = [row | {"family": n} for row in rows[-3:]]
    splits = load_task(Config(task="sql", db=database(tmp_path / "a.db", TABLE), data=rows, seed=seed)).splits()
    trained, held = ({example.row["family"] for example in splits[name]} for name in ("train", "test"))
    assert len(held) == 2 and not trained & held


@pytest.mark.parametrize(
    ("one", "other", "are_copies"),
    [
        ("12-3", "1*23", False),
        ("1.5", "-15", False),
        ("Square -15", "Square 15", False),
        ("Halve .5", "Halve 5", False),
        ("Sort 1 23", "Sort 12 3", False),
        ("12 - 3", "12 / 3", False),
        ("12 - 3", "12, 3", False),
        ("x*y", "x/y", False),
        ("(1+2)*3", "1+2*3", False),
        ("9-(2+3)", "9-2+3", False),
        ("5 - -3", "5 - 3", False),
        ("Square -x", "Square x", False),
        ("**Who** and/or what?", "Who and or what", True),
        ("a != 3", "a = 3", False),
        ("What is 12-3?", "what is 12 - 3", True),
        ("COUNT(*) IN (1,2);", "count( * ) in (1, 2)", True),
        ("The top-5 (No.1)", "the top 5, no. 1.", True),
    ],
)
def test_punctuation_tells_rows_apart_only_where_it_is_arithmetic(capsys, one, other, are_copies):
    config = Config(data=[{"prompt": one}, {"prompt": "a third"}], eval_data=[{"prompt": other}])
    RewardFunctions(config, lambda completions: [0]).splits()
    assert ("have a training row's text" in capsys.readouterr().err) == are_copies


@pytest.mark.parametrize("change", ["none", "prompts", "no checkpoint"])
def test_a_run_whose_release_took_other_rows_for_copies_keeps_its_split(commands, config, tmp_path, change):
    rows = [{"prompt": f"{n}{sign}7"} for n in range(8) for sign in "-*/"] + [
        {"prompt": f"{n} long " * 9} for n in range(5)
    ]
    settings = {"data": rows, "holdout": 0.4, "eval_examples": 99, "prompts_per_step": 8, "max_prompt_tokens": 50}
    with mock.patch("minigrpo.task.holdout.ARITHMETIC", re.compile("(?!)")):
        run, straight = train(config(**settings, steps=2)), train(config(**settings, steps=3, out=tmp_path / "three"))
    new = train(config(**settings, steps=1, out=tmp_path / "new"))

    def places(file):
        return {line["source"].rpartition(", ")[2] for line in lines(file)}

    trained, held = places(run / "samples.jsonl"), places(run / "answers.jsonl")
    assert trained & places(new / "answers.jsonl")
    if change == "no checkpoint":
        shutil.rmtree(run / "checkpoint")
    result = commands.eval(run, *["--system", "Hi."] * (change == "prompts"))
    assert result.status == 0 and ("cannot be recovered" in result.err) == (change != "none")
    assert places(run / "answers.jsonl") <= held
    if change == "none":
        assert commands.train("--resume", run, "--steps", 3).status == 0
        assert outcome(run)[::2] == outcome(straight)[::2] and places(run / "answers.jsonl") == held


def test_near_copies_in_eval_data_are_counted(capsys):
    chats = [[{"role": "user", "content": text}] for text in ("One, two.", "one\ntwo", "three")]
    config = Config(data=[{"prompt": chats[0]}], eval_data=[{"prompt": chat} for chat in chats[1:]])
    RewardFunctions(config, lambda completions: [0]).splits()
    assert "1 of 2 held-out rows have a training row's text" in capsys.readouterr().err


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("then", ["eval", "resume"])
def test_a_figure_belongs_to_the_weights_that_were_saved_last(commands, config, tmp_path, monkeypatch, rank, then):
    settings = {"eval_examples": 12, "lora_rank": rank, "learning_rate": 0.03}
    whole, run = train(config(out=tmp_path / "whole", **settings)), train(config(steps=1, **settings))
    with monkeypatch.context() as killed:
        killed.setattr(Run, "save_and_export", lambda _: exit(9))
        with pytest.raises(SystemExit):
            commands.train("--resume", run, "--steps", 4, "--save-every", 1)
    card = run / "model" / "README.md"
    assert "accuracy" not in card.read_text() and not (run / "report.html").exists()
    assert "older than the run's checkpoint" in commands.eval(run, "--ask", "?").err
    assert (commands.eval(run) if then == "eval" else commands.train("--resume", run)).status == 0
    assert outcome(run)[2] == outcome(whole)[2] and lines(run / "answers.jsonl") == lines(whole / "answers.jsonl")
    assert card.read_text() == (whole / "model" / "README.md").read_text()
    assert "older" not in commands.eval(run).err


def test_a_step_that_skips_every_group_logs_no_entropy_or_kl(config):
    config = config(task=None, data=[{"prompt": "a"}], steps=11, skip_flat_groups=True, max_new_tokens=1)
    run = train(config, RewardFunctions(config, lambda completions: [1] * len(completions)))
    assert not {"entropy", "kl", "clip_fraction"} & {key for line in lines(run / "metrics.jsonl") for key in line}


def test_a_logged_mean_or_count_gets_no_interval(config):
    def reward(completions, n, log_metric):
        log_metric("mean", sum(n) / len(n))
        log_metric("count", sum(n))
        return [0] * len(completions)

    rows = [{"prompt": f"row {n}", "n": n * n % 7} for n in range(40)]
    config = config(task=None, data=rows[:2], eval_data=rows, steps=1, eval_examples=40, max_new_tokens=1)
    figures = json.loads((train(config, RewardFunctions(config, reward)) / "eval.json").read_text())["splits"]["test"]
    assert {"mean", "count"} <= figures["after"].keys() - figures["intervals"]["after"].keys()


def test_an_option_that_cannot_act_says_so(commands, tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"question": "?", "expected_result": 2, "completion": "SELECT 1"}])
    flags = ["--task", "sql", "--db", database(tmp_path / "a.db", TABLE), "--data", data]
    assert "cannot act" not in commands.eval(*flags, "--rescore").err
    flags += ["--reward", "design=partial", "steps_per_unit=5", "cost=relative"]
    said = commands.eval(*flags, "--rescore").err
    assert "design=partial cannot act: no row is judged" in said and "steps_per_unit=5 cannot act" in said
    assert said.count("cannot act") == 2  # with no reference, a relative cost compares siblings
    small = ["--model", tiny, "--steps", 1, "--max-new-tokens", 1, "--eval-examples", 0, "--out", tmp_path / "run"]
    said = commands.train(*flags, *small).err
    assert "design=partial cannot act" in said


def test_a_resume_is_refused_when_rows_have_changed_only_in_the_wal_file(commands, config, tmp_path):
    db = database(tmp_path / "a.db", f"PRAGMA journal_mode = WAL; {TABLE}")
    rows = [{"question": "?", "query": "SELECT x FROM t"}]
    run, before = train(config(task="sql", db=db, data=rows, steps=1, max_new_tokens=1)), db.read_bytes()
    with closing(sqlite3.connect(db, isolation_level=None)) as writer:
        writer.execute("INSERT INTO t VALUES (3)")
        result = commands.train("--resume", run, "--steps", 2)
        assert db.read_bytes() == before and result.status == 2 and "WAL file of --db has changed" in result.err


def with_template(tiny, folder, opening):
    template = shutil.copytree(tiny, folder, dirs_exist_ok=True) / "chat_template.jinja"
    template.write_text(opening + template.read_text())
    return folder


def test_a_resume_is_refused_when_the_chat_template_has_changed(commands, config, tiny, tmp_path):
    run = train(config(model=with_template(tiny, tmp_path / "base", ""), steps=1))
    with_template(tiny, tmp_path / "base", "Be brief.")
    assert "the chat template has changed" in commands.train("--resume", run, "--steps", 2).err


def test_a_template_keeps_the_day_on_which_the_run_began(commands, config, tiny, tmp_path, monkeypatch):
    def on(day):
        monkeypatch.setattr(prepare, "date", type("Day", (), {"today": staticmethod(lambda: date(2024, 2, day))}))

    model = with_template(tiny, tmp_path / "base", "{{ strftime_now('%d %b') }}")
    on(1)
    whole, run = train(config(model=model, out=tmp_path / "whole")), train(config(model=model, steps=2))
    on(2)
    assert commands.train("--resume", run, "--steps", 4).status == 0
    assert outcome(run) == outcome(whole) and "01 Feb" in (run / "model" / "README.md").read_text()
    assert recorded(train(config(out=tmp_path / "plain", steps=1)))["date"] is None


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], lambda b: b.replace(b'"step"', b'"stop"')],
)
def test_a_damaged_checkpoint_is_refused_and_the_run_is_left_alone(commands, config, damage):
    run = train(config(steps=1))
    state, before = run / "checkpoint" / "state.safetensors", outcome(run)
    state.write_bytes(damage(state.read_bytes()))
    result = commands.train("--resume", run, "--steps", 2)
    assert result.status == 2 and "damaged" in result.err and outcome(run) == before and recorded(run)["steps"] == 1


def test_another_number_of_processes_is_told_what_will_differ(commands, config):
    inputs = train(config(steps=1)) / "checkpoint" / "inputs.json"
    inputs.write_text(inputs.read_text().replace('"processes": 1', '"processes": 2'))
    result = commands.train("--resume", inputs.parent.parent, "--steps", 2)
    assert result.status == 0 and "number of processes was 2" in result.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("write", [files.append_lines, files.write_lines])
def test_a_full_disk_names_the_file(tmp_path, write):
    for name in ("log.jsonl", "log.partial"):
        (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"cannot write .*log.jsonl: No space left"):
        write(tmp_path / "log.jsonl", [{"a": 1}])


@pytest.mark.parametrize(("length", "size"), [(30_000, "30001 tokens"), (2_000_000, "2000000 characters")])
def test_a_prompt_that_is_too_long_is_given_its_true_size(config, length, size):
    config = config(task=None, data=[{"prompt": "\1" * length}], max_prompt_tokens=9)
    with pytest.raises(UserError, match=f"too long: {size}, over the limit of 9"):
        train(config, RewardFunctions(config, lambda completions: [0]))


def test_a_run_whose_rows_share_one_prompt_keeps_its_split(commands, config):
    run = train(config(data=[{"prompt": "the same", "n": n} for n in range(20)], steps=1))
    assert (
        "train: 18 rows" in commands.train("--resume", run, "--steps", 2).err and "on 2 rows" in commands.eval(run).out
    )


def test_sampled_rows_are_flagged_even_without_the_checkpoint(commands, config, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(20)])
    shutil.rmtree((run := train(config(data=data, steps=1))) / "checkpoint")
    assert "NOT HELD OUT: 4 of them" in commands.eval(run, "--data", data).out


def test_a_resume_is_refused_when_an_edited_task_has_other_rows(commands, config, tmp_path):
    task = Path(shutil.copy(TOY, tmp_path / "edited.py"))
    run = train(config(task=task, steps=1))
    py_compile.compile(task)  # the edit keeps the file's size and time, so this cache still passes for fresh
    written = task.stat().st_mtime_ns
    task.write_text(task.read_text().replace('"train": 22', '"train": 23'))
    os.utime(task, ns=(written, written))
    assert "training prompts has changed" in commands.train("--resume", run, "--steps", 2).err
