"""Import paths that have no file of their own: those of the released layout, and a checkout's `minigrpo.rewards`.

Nothing is imported until a program asks for it. The rest of minigrpo uses no released path.
"""

import sys
from collections import ChainMap
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

# A released module -> the module that it now is, and then those that took over some of its names.
MOVED = {
    "alerts": ["run.alerts"],
    "audit": ["evidence.audit"],
    "batch": ["batch"],
    "checkpoint": ["backend.huggingface"],
    "cli": ["cli", "run.commands"],
    "comparison": ["evidence.comparison", "evidence.tables"],
    "data": ["task.data", "errors"],
    "device": ["backend.device", "backend.allocator"],
    "evaluate": ["evidence.evaluate", "backend.memory"],
    "folder": ["run.folder", "backend.files"],
    "functions": ["task.functions"],
    "general": ["evidence.general"],
    "grpo": ["grpo", "released"],
    "log": ["run.log"],
    "optimizer": ["backend.optimizer"],
    "processes": ["backend.processes"],
    "report": ["evidence.report"],
    "resume": ["run.checkpoint"],
    "rewards.json.labels": ["rewards.json.labels", "rewards.json.probes"],
    "rewards.json.protocol": ["rewards.json.protocol", "rewards.json.schemas"],
    "run": ["run", "run.training", "run.stopping"],
    "sampler": ["sampler", "backend.fast_sampler"],
    "scoring": ["task.scoring"],
    "setup": ["run.prepare"],
    "stats": ["evidence.stats"],
    "tokenizer": ["backend.tokenizer", "backend.templates"],
    "trackers": ["run.trackers"],
}
RENAMED = {"minigrpo.batch": {"Row": "Tree"}, "minigrpo.sampler": {"Sampler": "FastSampler"}}


def objective(tokens: Any, weights: Any, beta: float, algorithm: Any) -> tuple[Any, Any]:
    """`grpo_loss` in its released form: the loss, and the sums over the tokens of [KL, -log p, clipped, 1]."""
    loss, measures = import_module("minigrpo.grpo").grpo_loss(tokens, weights, beta, algorithm)
    sums = [(values * tokens.mask).sum() for values in (*measures.values(), 1.0)]
    return loss, import_module("torch").stack(sums).detach()


class Finder:
    """Python asks this about every import, before it looks for a file."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        module = name.removeprefix("minigrpo.")
        if module not in (*MOVED, "rewards") or not name.startswith(("minigrpo.", "rewards.")):
            return None
        spec = PathFinder.find_spec(name, path)
        if module == "rewards":  # a wheel installs the tasks inside the package; a checkout has them beside it
            return spec or spec_from_file_location(name, Path(__file__).parent.parent / "rewards" / "__init__.py")
        spec = spec or ModuleSpec(name, None)
        spec.loader = Loader(name, spec.origin or "")
        return spec


class Loader(SourceFileLoader):
    """Loads the module that a released one now is, and has it look elsewhere for the names that left."""

    def exec_module(self, module: ModuleType) -> None:
        package = "minigrpo." * self.name.startswith("minigrpo.")  # a checkout's tasks also import without it
        home, *others = (package + name for name in MOVED[self.name.removeprefix(package)])

        def elsewhere(name: str) -> Any:
            if name == "__all__" or not name.startswith("_"):  # Python probes for the others, and must load nothing
                names = dict(ChainMap(vars(module), *(vars(import_module(other)) for other in others)))
                names |= {old: names[new] for old, new in RENAMED.get(home, {}).items()}
                names["__all__"] = [public for public in names if not public.startswith("_")]
                if name in names:
                    return names[name]
            raise AttributeError(f"module {home!r} has no attribute {name!r}")

        if home == self.name:
            super().exec_module(module)
        else:
            sys.modules[self.name] = module = import_module(home)
        vars(module)["__getattr__"] = elsewhere


sys.meta_path.insert(0, Finder())
