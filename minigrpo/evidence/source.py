"""The code that makes a run's figures, as text: the algorithm's files, the reward, and a script's functions.

A function is known by its own source and by what it uses of the user's code, and not by its whole file. So a script may
change its seed, its comments or `resume=True`, and still be the same algorithm.
"""

import ast
import dis
import hashlib
import inspect
import sys
from collections.abc import Collection, Iterator, Set
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from ..task import Task, user_code

PACKAGE = Path(__file__).parent.parent
CORE = ["trainer.py", "grpo.py", "sampler.py", "model.py", "batch.py"]
CORE += ["backend/fast_sampler.py", "backend/optimizer.py", "backend/adapters.py"]  # these wrap the five in every run

Pairs = Iterator[tuple[str, Any]]


def core_source() -> dict[str, str]:
    return {name: (PACKAGE / name).read_text(encoding="utf-8") for name in CORE}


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


def described(function: Any) -> dict[str, str]:
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    return {"name": name, "source": "\n".join(line for pair in reached(name, function) for line in as_text(*pair))}


def is_users(value: Any) -> bool:
    """Whether this function, class or module is neither minigrpo's nor an installed library's."""
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or "builtins"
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
    return value is None or isinstance(value, int | float | str)


def is_container(value: Any) -> bool:
    return isinstance(value, Collection) and not is_constant(value)


def reached(name: str, value: Any, attributes: Set[str] = frozenset(), above: Set[int] = frozenset()) -> Pairs:
    """The value and all that it uses, by name. Of an object or a module, that is the `attributes` that code names."""
    if callable(value) and not isinstance(value, type):
        value = inspect.unwrap(value, stop=lambda wrapper: isinstance(wrapper, FunctionType) and is_users(wrapper))
    if id(value) in above or (inspect.ismodule(value) and not is_users(value)):
        return
    yield name, value
    parts: dict[str, Any] = {}
    if isinstance(value, partial):
        given = {str(n): argument for n, argument in enumerate(value.args)} | value.keywords
        parts = {name: value.func} | {f"{name}({key})": tuple(v) if type(v) is list else v for key, v in given.items()}
    elif inspect.ismethod(value):
        parts = {name: value.__self__}
    elif isinstance(value, FunctionType) and is_users(value):
        parts, attributes = used_by(value), named_in(value.__code__, "LOAD_ATTR", "LOAD_METHOD")
    elif isinstance(value, type) and is_users(value):
        members = {key: getattr(v, "fget", getattr(v, "__func__", v)) for key, v in vars(value).items()}
        parts = {f"{name}.{key}": v for key, v in members.items() if inspect.isfunction(v) or key[0] != "_"}
        parts |= {base.__name__: base for base in value.__bases__ if is_users(base)}
    else:
        if is_users(kind := type(value)):
            parts[kind.__name__] = kind
            methods = inspect.getmembers(kind, inspect.isfunction)
            attributes = attributes | {key for _, method in methods for key in method.__code__.co_names}
        own = getattr(value, "__dict__", {})
        parts |= {f"{name}.{key}": own[key] for key in sorted(own.keys() & attributes)}
    for key, part in parts.items():
        yield from reached(key, part, attributes, above | {id(value)})


def used_by(function: FunctionType) -> dict[str, Any]:
    """Its defaults, and what it takes from its module and from enclosing functions."""
    code, module = function.__code__, function.__globals__
    used = {name: module[name] for name in sorted(named_in(code, "LOAD_GLOBAL") & module.keys()) if name[:2] != "__"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            used[name] = cell.cell_contents
    used |= {f"default {n}": value for n, value in enumerate(function.__defaults__ or ())}
    return used | (function.__kwdefaults__ or {})


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from instructions(step.argval) if inspect.iscode(step.argval) else [step]


def named_in(code: CodeType, *operations: str) -> set[str]:
    return {step.argval for step in instructions(code) if step.opname in operations}


def as_text(name: str, value: Any) -> list[str]:
    if is_constant(value):
        has_text = not set(repr(value)).isdisjoint("'\"")  # it may be a secret, such as a key from the environment
        return [f"{name} = <text {short_digest(repr(value))}>" if has_text else f"{name} = {value!r}"]
    if isinstance(value, FunctionType) and is_users(value):
        return source_of(value)
    is_named = isinstance(value, FunctionType | BuiltinFunctionType | MethodType | type)
    return [f"{name} = {value.__qualname__}"] if is_named else []


def source_of(function: FunctionType) -> list[str]:
    """Without comments. A list, dict or array that it uses may be filling up, so it counts as its module wrote it."""
    code = function.__code__
    try:
        module = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        module = ast.Module([], [])
    nodes = [node for node in ast.walk(module) if defines(node, code)]
    if not nodes:  # at a prompt, or under `python -c`
        return [" ".join(f"{step.opname}({step.argrepr})" for step in instructions(code))]
    containers = {name for name, value in used_by(function).items() if is_container(value)}
    return list(map(ast.unparse, nodes + [node for node in module.body if assigned(node) & containers]))


def defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name == code.co_name and [*node.decorator_list, node][0].lineno == code.co_firstlineno
    return False


def assigned(node: ast.stmt) -> set[str]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return {name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
