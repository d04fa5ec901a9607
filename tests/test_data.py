"""One reader, and files as people really save them."""

import pytest

from minigrpo import UserError
from minigrpo.task.data import read_rows

CLEAN = [{"question": 'Wer, "wo"; é?', "db_id": "a"}, {"question": "two\nlines", "db_id": "b"}]
CSV = 'question,db_id\n"Wer, ""wo""; é?",a\n"two\nlines",b\n'
A, B = r'{"question": "Wer, \"wo\"; é?", "db_id": "a"}', r'{"question": "two\nlines", "db_id": "b"}'


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(tmp_path / name, ["question"], ["db_id"])


def separated(separator):
    return CSV.replace("n,d", f"n{separator}d").replace('",a', f'"{separator}a').replace('",b', f'"{separator}b')


LAYOUTS = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + separated(";"),
    "tabs.txt": separated("\t"),
    "spaces.csv": separated(", "),
    "letter-case.csv": CSV.replace("question,db_id", " Question ,DB ID"),
    "title.csv": 'Our "question list, 2026\n,\n\n' + CSV,
    "empty-cells.csv": CSV.replace("db_id", "db_id,,").replace(",a\n", ",a,,\n,,,\n\n"),
    "joined.csv": CSV.replace(",a\n", ",a\nquestion,db_id\n"),
    "lines.jsonl": f"\ufeff{A}\r\n\r\n{B.replace('question', 'Question')}",
    "lines.json": f"{A}\n{B}\n",
    "list.json": f"[\n{A},\n{B}\n]",
    "wrapped.json": f'{{"version": 1, "data": [{A}, {B}]}}',
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_clean_rows(tmp_path, name):
    assert read(tmp_path, name, LAYOUTS[name]) == CLEAN


def test_in_a_file_of_one_column_a_comma_is_text(tmp_path):
    assert read(tmp_path, "one.csv", "question\nWho, and why?\n") == [{"question": "Who, and why?"}]


@pytest.mark.parametrize("text", ['"Jaws" was made when?', '"An open quotation', '"a" or "b"'])
def test_in_a_tsv_file_that_quotes_no_cell_a_quotation_mark_is_text(tmp_path, text):
    rows = read(tmp_path, "a.txt", f"question\tdb_id\n{text}\ta\t\n\nWho?\n")
    assert rows == [{"question": text, "db_id": "a"}, {"question": "Who?", "db_id": None}]
    assert read(tmp_path, "one.tsv", f"question\n{text}\n") == [{"question": text}]


def test_a_quoted_cell_of_a_tsv_file_may_hold_indented_lines(tmp_path):
    rows = read(tmp_path, "a.tsv", 'db_id\tquestion\na\t"def f():\n\treturn 1"\n')
    assert rows == [{"db_id": "a", "question": "def f():\n\treturn 1"}]


def test_a_cell_spells_lists_and_numbers_as_json(tmp_path):
    (row,) = read(tmp_path, "a.csv", 'question,x,y,z\n007,"[[1, ""a""]]",TRUE,[1\n')
    assert (row.text("question"), row.value("x"), row.value("y")) == ("007", [[1, "a"]], True)
    with pytest.raises(UserError, match="line 2: z is not valid JSON"):
        row.value("z")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,db_id\nWho, and why?,a\n", "line 2: more cells than columns"),
        ("a.csv", 'question,db_id\nfine,a\n"open,a\nlost,b\n', "line 3: not valid CSV"),
        ("a.tsv", 'question\tdb_id\n"open\ta\nIs it 5"\tb\n', "line 3: this could be a row"),
        ("a.tsv", 'question\tdb_id\n"say ""hi"""\ta\n"Jaws" when?\tb\n', "line 3: not valid CSV"),
        ("a.tsv", 'question\n"two\nlines"\n"Jaws" when?\n', "line 4: not valid CSV"),
        ("a.tsv", '"question"\t"db_id"\n"Jaws" when?\tb\n', "line 2: not valid CSV"),
        ("a.csv", "question,Question\na,b\n", "two columns are named question"),
        ("a.csv", "frage,db_id\na,b\n", "no column named question"),
        ("a.csv", "question\n", "has no rows"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.jsonl", f"{A}\n\n{B[:-1]}\n", "line 3: not valid JSON"),
        ("a.json", f"[{A}, 7]", "row 2: a row must be a JSON object"),
        ("a.jsonl", "", "has no rows"),
    ],
)
def test_a_broken_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_parquet_gives_the_rows_that_json_would(tmp_path):
    import datetime
    import decimal

    import pyarrow.parquet

    row = {"Prompt": [{"role": "user", "content": "?"}], "day": datetime.date(2024, 2, 29), "n": decimal.Decimal("1.5")}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    (read,) = read_rows(tmp_path / "a.parquet", ["prompt"])
    assert read == {"prompt": row["Prompt"], "day": "2024-02-29", "n": 1.5} and read.source.endswith("row 1")


@pytest.mark.parametrize(("name", "message"), [("a.XLSX", "is a spreadsheet.*CSV UTF-8"), ("a.parquet", "as Parquet")])
def test_a_file_of_another_kind_is_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"PK\3\4\xff")
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path / name)


def test_a_very_long_cell_is_read(tmp_path):
    (tmp_path / "a.csv").write_text(f'prompt,n\n"{"word, " * 30_000}end",1\n')
    assert len(read_rows(tmp_path / "a.csv", ["prompt"])[0]["prompt"]) == 180_003
