"""DeepSpeed's marks for modules inside which ranks may take different paths. Here they may in any, so the marks are
kept for the script to read back, and change nothing."""

from collections.abc import Callable, Sequence

from torch import nn

_MARK = "_z3_leaf"


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)[_MARK] = flag


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(_MARK))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def _mark_classes(model: nn.Module, classes: Sequence[type | str], flag: bool) -> list[nn.Module]:
    def names(cls: type) -> set[type | str]:
        return {cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}"}

    found = [module for module in model.modules() if any(names(cls) & set(classes) for cls in type(module).__mro__)]
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True, **_: object
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, True)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True, **_: object
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, False)


def _mark_names(
    model: nn.Module, wanted: Sequence[str], matches: Callable[[str, str], bool], flag: bool
) -> tuple[list[nn.Module], list[str]]:
    """Gives the modules, and those of `wanted` that match none."""
    modules = dict(model.named_modules())
    found = [module for name, module in modules.items() if any(matches(name, each) for each in wanted)]
    for module in found:
        set_z3_leaf_module(module, flag)
    return found, [each for each in wanted if not any(matches(name, each) for name in modules)]


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark_names(model, module_names, str.__eq__, flag)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark_names(model, module_name_suffixes, str.endswith, flag)
