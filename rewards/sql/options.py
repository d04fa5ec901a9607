"""What `reward:` may set, beside the `Limits` of sandbox.py."""

from dataclasses import dataclass

from minigrpo.config import setting

from .sandbox import Limits


@dataclass(frozen=True)
class Options(Limits):
    design: str = setting("gated", "how the stages add up", choices=("gated", "partial", "sparse", "additive"))
    cost: str = setting("relative", "what t measures", choices=("relative", "steps", "wall"))
    steps_per_unit: int = setting(100_000, "with cost=steps, t is SQLite's step count divided by this", least=1)
    column_order: bool = setting(True, "if false, the right columns may come in any order")
    extra_columns: bool = setting(False, "if true, a result may have more columns than the right ones")
    values: int = setting(0, "the prompt shows this many values of each text column that has few", least=0)
    notes: str | None = setting(None, "a text file about the database, for every prompt")
    tables: list[str] = setting((), "the tables that the prompt shows (default: all)")
    questions: str = setting("all", "of the built-in set; or those with a `slow` form", choices=("all", "slow"))
    workers: int = setting(0, "processes that run queries; 0 is one a core, up to 8", least=0)
    parser: str = setting("sql", "selects this task in an experiment file", choices=("sql",))
