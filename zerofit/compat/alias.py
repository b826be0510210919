"""Serves DeepSpeed's tree of modules from memory, to `import` and to `importlib.metadata`."""

import functools
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from zerofit.compat import surface

_MODELING = "transformers.modeling_utils"


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return (
            f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {surface.VERSION}\n" if filename == "METADATA" else None
        )

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder, Loader):
    def __init__(self, root: str) -> None:
        self.root = root

    def _path_of(self, name: str) -> str | None:
        return name[len(self.root) + 1 :] if f"{name}.".startswith(f"{self.root}.") else None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == _MODELING and self.root == "deepspeed":
            return _with_sharded_loading(PathFinder.find_spec(name, path))
        if (inside := self._path_of(name)) is None:
            return None
        if inside not in surface.MODULES:
            # With no `name`, `from deepspeed import x` lets this error through, in place of Python's own.
            raise ModuleNotFoundError(surface.refusal(inside))
        return ModuleSpec(name, self, origin="zerofit", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        populate(module, self._path_of(module.__name__) or "")

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        # Only when asked by name, so that a tracker's list of the installed packages stays true.
        if (getattr(context, "name", None) or "").lower() == self.root:
            yield _Distribution()


def _with_sharded_loading(spec: Any) -> Any:
    """transformers calls nothing of DeepSpeed's while it loads a quantised model, so its own module is adapted."""
    if spec is None:
        return None
    run = spec.loader.exec_module

    def run_and_adapt(module: ModuleType) -> None:
        run(module)
        import_module("zerofit.compat.quantised_loading").adapt(module)

    spec.loader.exec_module = run_and_adapt
    return spec


def _refuse(path: str) -> NoReturn:
    raise AttributeError(surface.refusal(path))


def _look_up(module: ModuleType, path: str, name: str) -> Any:
    inside = f"{path}.{name}".lstrip(".")
    if inside in surface.MODULES:
        return import_module(f"{module.__name__}.{name}")
    if name not in surface.MODULES[path]:
        _refuse(inside)
    home, _, attribute = surface.MODULES[path][name].partition(":")
    return getattr(import_module(home), attribute)


def populate(module: ModuleType, path: str) -> None:
    """Names load on first use, since transformers asks for some only to see whether they are there."""
    names = surface.MODULES[path]
    vars(module).update(
        __getattr__=functools.partial(_look_up, module, path),
        __dir__=lambda: sorted(names),
        __all__=[name for name in names if not name.startswith("_")],
    )


def is_served(root: str) -> bool:
    return any(isinstance(finder, _Finder) and finder.root == root for finder in sys.meta_path)


def serve(root: str) -> None:
    if not is_served(root):
        sys.meta_path.insert(0, _Finder(root))
