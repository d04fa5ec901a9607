"""The shape of the package, and how it behaves inside someone else's program."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
import torch
from helpers import ROOT, TOY, python

from minigrpo import cpu
from minigrpo.backend import device

PACKAGE = ROOT / "minigrpo"
WORKBENCH = ["config", "task", "backend", "evidence", "run", "cli"]  # each may import the core, and those before it
CORE = [path.stem for path in PACKAGE.glob("*.py") if path.stem not in (*WORKBENCH, "__init__")]


def imports():
    """Module -> the modules of the package that it imports, inside functions too."""
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                members = (f"{source}.{alias.name}" for alias in node.names)
                graph[name.removesuffix(".__init__")] |= {m if m in graph else source for m in members}
    del graph["minigrpo"]
    return graph


def test_imports_run_one_way():
    graph = imports()
    TopologicalSorter(graph).prepare()  # raises on a circle
    for module, sources in graph.items():
        for source in sources:
            assert source in graph, module
            assert layer(source) <= layer(module), (module, source)


def layer(module):
    name = module.split(".")[1]
    return -1 if name in CORE else WORKBENCH.index(name)


ONLY_THE_CORE = """
import importlib, pathlib, sys
for name in sys.argv[1:]:
    importlib.import_module(f"minigrpo.{name}")
files = [pathlib.Path(module.__file__) for name, module in sys.modules.items() if name.startswith("minigrpo")]
assert {file.parent.name for file in files} == {"minigrpo"}
assert {file.stem for file in files} == {"__init__", *sys.argv[1:]}
"""


def test_the_core_loads_no_file_from_a_folder_and_neither_config_nor_cli():
    assert "trainer" in CORE
    python(ONLY_THE_CORE, *CORE)


GUEST = """
import ctypes, os, sys, torch
torch.optim.AdamW([torch.zeros(1)])  # torch sets a variable of its own on first use
looked_up, get = [], ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: looked_up.append(name) or get(library, name)
for name in ("THP_MEM_ALLOC_ENABLE", "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.pop(name, None)
before = dict(os.environ)

import minigrpo, minigrpo.cli
minigrpo.train(minigrpo.Config(task=sys.argv[1], model=sys.argv[2], out=sys.argv[3], steps=1, eval_examples=1))
assert dict(os.environ) == before and "mallopt" not in looked_up

minigrpo.cli.eval_command([sys.argv[3], "--eval-examples", "1"])
assert "THP_MEM_ALLOC_ENABLE" in os.environ and ("mallopt" in looked_up) == minigrpo.cpu.GLIBC
"""


def test_only_the_commands_change_the_allocator_and_the_environment(tiny, tmp_path):
    python(GUEST, TOY, tiny, tmp_path / "run")


@pytest.mark.parametrize("missing", ["operators", "capabilities"])
def test_without_torchs_private_functions_a_step_is_the_same(trainer, monkeypatch, missing):
    usual = next(trainer().steps())
    if missing == "operators":
        monkeypatch.setattr(torch.ops, "mkldnn", object())
    else:
        for name in ("get_capabilities", "_is_avx2_supported", "_is_avx512_bf16_supported"):
            monkeypatch.delattr(torch.cpu, name, raising=False)
        assert device.best_precision(torch.device("cpu")) == "fp32"
    assert not cpu.can_prepack(torch.ones(2, 2))
    assert next(trainer().steps()).groups == usual.groups
