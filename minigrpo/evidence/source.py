"""The code that makes a run's figures, as text: the algorithm's files, the reward, and a script's functions.

A function is known by its own source and by what it uses of the user's code and values, and not by its whole file. So a
script may change its seed, its comments or `resume=True`, and still be the same algorithm.
"""

import ast
import dis
import hashlib
import inspect
import json
import math
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from ..task import Task, user_code

Pairs = list[tuple[str, Any]]  # values, each with the name by which code reaches it

FILES = ["trainer.py", "grpo.py", "sampler.py", "model.py", "batch.py"]
# These wrap the five.
FILES += [f"backend/{name}.py" for name in ("fast_sampler", "texts", "optimizer", "whitening", "adapters")]
# Read now, as they are imported: the user may be editing them for the next run while this one loads its data.
CORE = {name: (Path(__file__).parent.parent / name).read_text(encoding="utf-8") for name in FILES}

TASK_DEFAULTS = ("recipe", "learning_rate", "fp32_learning_rate", "cpu_prompts_per_step")
CONTAINERS = (dict, list, set, deque)
FILLING: dict[int, object] = {}  # containers that were empty when first seen: logs and caches, which are no settings


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def reward_source(task: Task) -> list[dict[str, str]]:
    """The user's classes and reward functions; and a digest of the built-in task that is, or is beneath, theirs."""
    own = [kind for kind in type(task).__mro__ if is_users(kind)]
    functions = getattr(task, "functions", None)
    sources = list(map(described, own + (list(functions.values()) if isinstance(functions, dict) else [])))
    for kind in (kind for kind in type(task).__mro__ if kind.__module__.startswith("minigrpo.rewards.")):
        files = sorted(Path(inspect.getfile(kind)).parent.rglob("*.py"))
        text = "".join(file.read_text(encoding="utf-8") for file in files)
        sources.append({"name": kind.__name__, "digest": short_digest(text)})
    return sources


def described(function: Any, unless: Sequence[object] = ()) -> dict[str, str]:
    """Its name and its source, which leaves out the values in `unless`."""
    named = function.func if isinstance(function, partial) else function
    name = named.__name__ if inspect.isroutine(named) or isinstance(named, type) else type(named).__name__
    return {"name": name, "source": "\n".join(filter(None, (as_text(*p) for p in reached(name, function, unless))))}


def reached(name: str, value: Any, unless: Sequence[object] = ()) -> Pairs:
    """The value and all that it uses. Of an object or a module, that is the attributes which any of that code reads."""
    attributes: set[str] = set()
    while True:
        pairs = list(walk(name, value, attributes, {id(other) for other in unless if other is not None}))
        functions = [function for _, function in pairs if isinstance(function, FunctionType) and is_users(function)]
        read = {key for function in functions for key in named_in(function.__code__, "LOAD_ATTR", "LOAD_METHOD")}
        if read <= attributes:
            return pairs
        attributes |= read


def walk(name: str, value: Any, attributes: Set[str], seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if inspect.isroutine(value):  # a library's decorator is seen through
        value = inspect.unwrap(value, stop=lambda wrapper: isinstance(wrapper, FunctionType) and is_users(wrapper))
    if is_constant(value):
        yield name, value
    elif id(value) not in seen:
        seen.add(id(value))
        yield name, value
        for key, part in parts_of(name, value, attributes).items():
            yield from walk(key, part, attributes, seen)


def parts_of(name: str, value: Any, attributes: Set[str]) -> dict[str, Any]:
    if isinstance(value, partial):
        return {name: value.func, f"{name}.args": value.args, f"{name}.keywords": value.keywords}
    if isinstance(value, MethodType):
        return {name: value.__self__}
    if isinstance(value, property | cached_property):
        return {name: value.fget if isinstance(value, property) else value.func}
    if isinstance(value, (*CONTAINERS, tuple)):
        if is_filling(value) or as_json(value) or isinstance(value, set):
            return {}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"{name}[{key if is_constant(key) else n}]": item for n, (key, item) in enumerate(items)}
    if (isinstance(value, FunctionType | type) or inspect.ismodule(value)) and not is_users(value):
        return {}
    if isinstance(value, FunctionType):
        return used_by(value)
    if isinstance(value, type):
        # What a task gives as defaults is among the run's settings, and the other dunders are mostly generated.
        keys = [key for key in vars(value) if key[:2] != "__" or key in ("__init__", "__post_init__", "__call__")]
        keys = [key for key in keys if not (issubclass(value, Task) and key in TASK_DEFAULTS)]
        members = {f"{name}.{key}": vars(value)[key] for key in keys}
        return members | {base.__name__: base for base in value.__bases__ if is_users(base)}
    kind = type(value)
    held = {*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())}
    parts = {f"{name}.{key}": getattr(value, key, None) for key in sorted(held & {*attributes})}
    return parts | ({kind.__name__: kind} if is_users(kind) else {})


def used_by(function: FunctionType) -> dict[str, Any]:
    """Its defaults, and what it takes from its module and from enclosing functions."""
    code, module = function.__code__, function.__globals__
    used = {name: module[name] for name in sorted(named_in(code, "LOAD_GLOBAL") & module.keys()) if name[:2] != "__"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            used[name] = cell.cell_contents
    used |= {f"default {n}": value for n, value in enumerate(function.__defaults__ or ())}
    return used | (function.__kwdefaults__ or {})


def is_users(value: Any) -> bool:
    """Whether this function, class or module is neither minigrpo's nor an installed library's."""
    name = value.__name__ if inspect.ismodule(value) else value.__module__ or "builtins"
    if isinstance(value, FunctionType):  # a library's decorator copies `__module__` from what it wraps
        name = value.__globals__.get("__name__", name)
    if name.startswith(f"{user_code.__name__}."):
        return True
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    installed = "site-packages" in file.parts or "dist-packages" in file.parts
    return name.partition(".")[0] not in ("minigrpo", *sys.stdlib_module_names) and not installed


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, Number | str | bytes | range | Enum | re.Pattern)


def is_filling(container: Any) -> bool:
    if not container:
        FILLING[id(container)] = container
    return id(container) in FILLING


def as_json(value: Any) -> str:
    """Empty unless it is plain data."""
    with suppress(TypeError, ValueError):
        return json.dumps(sorted(value) if isinstance(value, set | frozenset) else value)
    return ""


def as_text(name: str, value: Any) -> str:
    """Text is given by its digest, since it may be a secret, such as a key from the environment."""
    if isinstance(value, FunctionType) and is_users(value):
        return source_of(value.__code__)
    if isinstance(value, FunctionType | BuiltinFunctionType | MethodType | type):
        return f"{name} = {value.__qualname__}"
    if is_constant(value):
        text = repr(value)
    elif hasattr(type(value), "__array__") and hasattr(type(value), "tolist"):
        text = repr(value.tolist() if math.prod(value.shape) <= 10_000 else tuple(value.shape))
    elif isinstance(value, (*CONTAINERS, tuple, frozenset)) and not is_filling(value):
        text = as_json(value)
    else:
        text = ""
    is_shown = len(text) <= 80 and "'" not in text and '"' not in text
    return text and f"{name} = {text if is_shown else f'<{short_digest(text)}>'}"


def source_of(code: CodeType) -> str:
    """Without comments or docstring. At a prompt, or under `python -c`, there is only the bytecode."""
    nodes: list[Any] = []
    with suppress(OSError, SyntaxError):
        nodes = [node for node in ast.walk(ast.parse("".join(inspect.findsource(code)[0]))) if defines(node, code)]
    for node in nodes:
        if not isinstance(node, ast.Lambda) and ast.get_docstring(node) is not None:
            del node.body[0]
    return "\n".join(map(ast.unparse, nodes)) or " ".join(f"{s.opname}({s.argrepr})" for s in instructions(code))


def defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name == code.co_name and [*node.decorator_list, node][0].lineno == code.co_firstlineno
    return False


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from instructions(step.argval) if inspect.iscode(step.argval) else [step]


def named_in(code: CodeType, *operations: str) -> set[str]:
    return {step.argval for step in instructions(code) if step.opname in operations}
