"""Imports the Python file that holds a user's task or reward functions.

Its folder becomes a package below this module, with the folder's path spelt in its name. So relative imports work, no
installed package is hidden, and a process that the user's code spawns can import it by name.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from ..errors import UserError

__path__: list[str] = []


class FolderFinder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        parent, _, folder = name.rpartition(".")
        if parent != __name__:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [bytes.fromhex(folder.removeprefix("at_")).decode(errors="surrogateescape")]
        return spec


sys.meta_path.append(FolderFinder())


def import_file(path: Path) -> ModuleType:
    """Run a user's Python file. It can import the files beside it, and those of its own package."""
    file = path.resolve()
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    package = ".".join([__name__, f"at_{bytes(root).hex()}", *file.parent.relative_to(root).parts])
    spec = importlib.util.spec_from_file_location(f"{package}.{file.stem.replace('.', '_')}", file)
    if not (file.is_file() and spec):
        raise UserError(f"there is no Python file {path}")
    sys.path += [str(file.parent), str(root)]
    try:
        importlib.import_module(package)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Python's bytecode cache would miss an edit that keeps the file's size and falls within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"cannot import {path}: {type(error).__name__}: {error}") from error
    return module


def module_file(name: str) -> str | None:
    """The file that `import_source` would run for this module, found without running anything."""
    folders, file = [*sys.path, str(Path.cwd())], None
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        folders, file = list(spec.submodule_search_locations or ()), spec.origin
    return file


def import_source(source: str) -> ModuleType:
    """A file if the name ends in .py; else a module that is installed, or in the current folder."""
    if source.endswith(".py"):
        return import_file(Path(source))
    # Add the current folder only if the module is in it. Otherwise a library could import a file that nobody named.
    if PathFinder.find_spec(source.partition(".")[0], [str(Path.cwd())]):
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(source)
    except Exception as error:
        raise UserError(f"cannot import {source}: {type(error).__name__}: {error}") from error
