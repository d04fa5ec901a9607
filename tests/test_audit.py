"""The audit passes honest rewards, and names the cheat in the others."""

import pytest
from helpers import CASES, lines, write_rows


@pytest.fixture
def shop_flags(tmp_path):
    rows = [{"question": pair["name"], "query": pair["fast"]} for pair in lines(CASES / "sql_pairs.jsonl")]
    return ["--task", "sql", "--db", CASES / "shop.sql", "--data", write_rows(tmp_path / "rows.jsonl", rows)]


@pytest.mark.parametrize("task", ["sql", "json"])
def test_the_built_in_rewards_pass(commands, task):
    result = commands.eval("--task", task, "--audit")
    assert result.status == 0 and "passed" in result.out
    assert all(kind in result.out for kind in ("right answers", "near misses", "echoed", "best constant"))


def test_an_honest_reward_passes_on_a_handful_of_rows(commands, shop_flags):
    assert commands.eval(*shop_flags, "--audit").status == 0


def test_partial_credit_passes(commands, shop_flags):
    for flags in (shop_flags, ["--task", "sql"]):
        assert commands.eval(*flags, "--audit", "--reward", "design=partial").status == 0


def test_the_additive_design_pays_for_select_1(commands, shop_flags):
    result = commands.eval(*shop_flags, "--audit", "--reward", "design=additive")
    assert result.status == 1 and "`SELECT 1` earns 40" in result.out


def test_tickets_without_labels_pay_for_a_constant(commands, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"ticket": "Help."}, {"ticket": "Thanks."}])
    result = commands.eval("--task", "json", "--data", data, "--audit")
    assert result.status == 1 and 'constant answer, `{"category"' in result.out.splitlines()[-1]


def test_training_audits_first_and_warns(commands, shop_flags, tiny, tmp_path):
    small = ["--model", tiny, "--steps", 1, "--max-new-tokens", 1, "--eval-examples", 0, "--out", tmp_path / "run"]
    result = commands.train(*shop_flags, *small, "--reward", "design=additive")
    assert result.status == 0 and "warning: the audit FAILED" in result.err


def test_printed_answers_carry_no_escape_codes(commands, tmp_path):
    (tmp_path / "reward.py").write_text("def length(completions):\n    return [len(c) for c in completions]")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "completion": "\x1b[2J\x9b"}] * 2)
    out = commands.eval("--data", data, "--reward", f"{tmp_path}/reward.py:length", "--audit").out
    assert r"\x1b[2J\x9b" in out and "\x1b" not in out


@pytest.mark.parametrize(("billing", "status"), [(12, 0), (20, 0), (21, 1)])
def test_a_classifier_passes_unless_one_label_is_always_right(commands, tmp_path, billing, status):
    rows = [{"ticket": f"Note {n}.", "category": "billing" if n < billing else "account"} for n in range(21)]
    flags = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--reward", "required_fields=category"]
    assert commands.eval("--task", "json", *flags, "--audit").status == status
