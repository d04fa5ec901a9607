"""The one reader of users' data files: JSONL, JSON, CSV and Parquet, as people really save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import UserError, read_text

HEADER_SEARCH = 50  # rows in which a CSV header is looked for
SEPARATORS = ",;\t|"
BLANK = re.compile(r"\s*")
QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*+)"(?![^\t\n])')  # of a TSV file
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


class Row(dict[str, Any]):
    """A row of a data file, and where it stands, for messages."""

    padded = False  # whether each object in it has the keys of all others in its column, with null for those it lacked

    def __init__(self, values: dict[str, Any], source: str, separator: str = ",") -> None:
        super().__init__(values)
        self.source = source
        self.separator = separator  # of a CSV file; where it is ";", a comma is usually the decimal mark

    def error(self, problem: object) -> UserError:
        return UserError(f"{self.source}: {problem}")

    def text(self, *columns: str, required: bool = True) -> str:
        """The first of these columns that is filled in."""
        for column in columns:
            value = self.get(column)
            if isinstance(value, list | dict):
                raise self.error(f"{column} must be text")
            if value is not None and str(value).strip():
                return str(value).strip()
        if required:
            raise self.error(f"the row has no {' or '.join(columns)}")
        return ""

    def value(self, column: str) -> Any:
        """A column that may hold a list, an object or a number. A CSV cell spells those as JSON."""
        return self.get(column)

    def number(self, column: str) -> int | float | None:
        """The number that a cell shows, as in $1,200.00 or 3,5. None if it shows none, and an error if two."""
        cell = self.text(column)
        shown = re.sub(r"(?<![\d.,])[$€£¥]\s*|\s*[$€£¥%]$", "", cell)
        numbers: set[int | float] = set()
        for point, groups in (
            (".", ","),
            (",", "." * (self.separator == ";" or not re.fullmatch(r"-?\d+\.\d+", shown))),
        ):
            whole = rf"[1-9]\d{{0,2}}(?:[\s'{groups}]\d{{3}})+|[1-9]\d{{0,99}}|0|(?=[{point}])"
            if match := re.fullmatch(rf"([-+]?)({whole})(?:[{point}](\d+))?([eE][-+]?\d\d?)?", shown):
                digits = match[1] + re.sub(r"\D", "", match[2])
                numbers.add(float(f"{digits}.{match[3] or 0}{match[4] or ''}") if match[3] or match[4] else int(digits))
        numbers |= {number / 100 for number in numbers if cell.endswith("%")}
        if len(numbers) > 1:
            readings = " or ".join(map(str, sorted(numbers)))
            raise self.error(f"{column} is {cell!r}, which could mean {readings}; write it with no grouping or % sign")
        return next(iter(numbers), None)


class CsvRow(Row):
    def value(self, column: str) -> Any:
        cell = self.get(column)
        if cell is None:
            return None
        try:
            return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
        except (ValueError, RecursionError) as error:
            if cell[0] in "[{":
                raise self.error(f"{column} is not valid JSON: {error}") from error
            return cell


def read_rows(path: Path | str, main: Sequence[str] = (), others: Collection[str] = ()) -> list[Row]:
    """The rows of a file that has one of the `main` columns, if any are named.

    A column of `main` or `others` is found whatever its letter case and spacing. Any other keeps its own name.
    """
    path, columns = Path(path), {fold(name): name for name in (*main, *others)}
    columns |= {name: name for name in (*main, *others)}  # two names may fold alike
    rows = list(file_rows(path, columns, main))
    if not rows:
        raise UserError(f"{path} has no rows")
    if main and not any(name in row for row in rows for name in main):
        raise UserError(f"{path} has no column named {' or '.join(main)}; it has {', '.join(rows[0])}")
    for row in rows:
        row.padded = path.name.lower().endswith((".parquet", ".padded.jsonl"))
    return rows


def file_rows(path: Path, columns: dict[str, str], main: Sequence[str]) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in SPREADSHEETS:
        raise UserError(f"{path} is a spreadsheet ({suffix}); in Excel or the like, use Save As and choose 'CSV UTF-8'")
    if suffix == ".parquet":
        return object_rows(parquet_items(path), path, columns)
    text = read_text(path)
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')")
    is_json = suffix not in (".csv", ".tsv") and ("json" in suffix or text.lstrip()[:1] in "[{")
    return json_rows(text, path, columns) if is_json else csv_rows(text, path, columns, main)


def fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def rename(names: Sequence[str], columns: dict[str, str], source: str) -> list[str]:
    names = [columns.get(name) or columns.get(fold(name), name.strip()) for name in names]
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise UserError(f"{source}: two columns are named {max(filter(None, names), key=names.count)}")
    return names


def json_rows(text: str, path: Path, columns: dict[str, str]) -> Iterator[Row]:
    """Objects one after another, or a list of them, or one object that holds such a list."""
    items: list[tuple[str, Any]] = []
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (blank := BLANK.match(text, end)) and blank.end() < len(text):
        line, start = line + text.count("\n", start, blank.end()), blank.end()
        try:
            item, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: not valid JSON: {error}") from error
        items.append((f"line {line}", item))
    if len(items) == 1:
        whole = items[0][1]
        if isinstance(whole, dict) and not columns.keys() & map(fold, whole):
            lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
            whole = lists[0] if len(lists) == 1 else whole
        if isinstance(whole, list):
            items = [(f"row {number}", item) for number, item in enumerate(whole, 1)]
    return object_rows(items, path, columns)


def parquet_items(path: Path) -> list[tuple[str, Any]]:
    """Its rows as JSON would hold them: a date is text, and a decimal is a float."""

    def plain(value: Any) -> Any:
        return float(value) if isinstance(value, Decimal) else getattr(value, "isoformat", value.__str__)()

    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise UserError(f"reading {path} needs: pip install pyarrow") from error
    try:
        items = parquet.read_table(path).to_pylist()
    except (ArrowException, OSError) as error:
        raise UserError(f"cannot read {path} as Parquet: {error}") from error
    return [(f"row {number}", json.loads(json.dumps(item, default=plain))) for number, item in enumerate(items, 1)]


def object_rows(items: list[tuple[str, Any]], path: object, columns: dict[str, str]) -> Iterator[Row]:
    names: dict[tuple[str, ...], list[str]] = {}
    for place, item in items:
        source = f"{path}, {place}"
        if not isinstance(item, dict):
            raise UserError(f"{source}: a row must be a JSON object")
        if re.search(r"[\ud800-\udfff]", json.dumps(item, ensure_ascii=False)):
            raise UserError(f"{source}: the text holds half of a Unicode surrogate pair")
        if (keys := tuple(item)) not in names:
            names[keys] = rename(keys, columns, source)
        if any(value not in (None, "") for value in item.values()):
            yield Row(dict(zip(names[keys], item.values(), strict=True)), source)


def csv_rows(text: str, path: Path, columns: dict[str, str], main: Sequence[str]) -> Iterator[Row]:
    """The rows under the header, which is the early row that names the most known columns."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    candidates = [
        (len(columns.keys() & map(fold, cells)), sum(map(bool, cells)), len(cells), separator, number)
        for separator in SEPARATORS
        for number, line in enumerate(islice(io.StringIO(text), HEADER_SEARCH))
        if any(cells := next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
        and (not main or set(map(fold, main)) & set(map(fold, cells)))
    ]
    if not candidates:
        first = text.strip().partition("\n")[0][:80]
        raise UserError(f"{path} has no column named {' or '.join(main)}; it begins {first!r}")
    *_, width, separator, title_lines = max(candidates, key=lambda candidate: candidate[:3])
    text = "\n" * title_lines + text.split("\n", title_lines)[-1]  # a title need not be valid CSV
    delimiter = separator if width > 1 else "\x1f"  # with one column nothing separates, and a comma is part of the text
    is_tsv = delimiter == "\t" or (width == 1 and path.suffix.lower() == ".tsv")
    (line, header), *body = tsv_records(text, path, delimiter) if is_tsv else records(text, path, delimiter)
    names = rename(header, columns, f"{path}, line {line}")
    for line, cells in body:
        if any(cells[len(names) :]):
            raise UserError(
                f"{path}, line {line}: more cells than columns; put text that holds {separator!r} in quotes"
            )
        if cells != header:
            values = zip(names, cells + [""] * len(names), strict=False)
            yield CsvRow({name: cell or None for name, cell in values if name}, f"{path}, line {line}", separator)


def records(text: str, path: Path, delimiter: str, quote: str | None = '"') -> list[tuple[int, list[str]]]:
    """The cells of each row that is not empty, with the line on which it begins."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    found, line = [], 1
    try:
        for cells in reader:
            found.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not valid CSV ({error}); check its quotation marks") from error
    return [(line, cells) for line, cells in found if any(cells)]


def tsv_records(text: str, path: Path, delimiter: str) -> list[tuple[int, list[str]]]:
    """A spreadsheet quotes the cells of a TSV file as in CSV, but most programs write each cell as it is."""
    plain = records(text, path, delimiter, quote=None)
    header = plain[0][1]
    try:
        quoted = records(text, path, delimiter)
    except UserError:
        # A well-formed quoted cell that holds a quotation mark, a tab or a line break was quoted on purpose.
        needed_quotes = (re.search(r'["\t\n]', cell) for cell in QUOTED_CELL.findall(text))
        if header[0].startswith('"') or any(needed_quotes):  # so the file does quote its cells, and has a mistake
            raise
        return plain
    # In a file that quotes nothing, a cell that begins with a quotation mark may swallow the rows below it.
    is_table = all(len(cells) == len(header) > 1 and cells[0] for _, cells in plain)
    if is_table and (swallowed := dict(plain).keys() - dict(quoted).keys()):
        raise UserError(
            f"{path}, line {min(swallowed)}: this could be a row, or part of a quoted cell that begins above it;"
            " save the file as CSV or JSONL"
        )
    return quoted
