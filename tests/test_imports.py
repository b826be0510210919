"""import-linter checks the layers. These check what lies inside them, counting imports in functions too."""

import graphlib
import re

import grimp

from tests.conftest import REPOSITORY

CORE = ["zero", "comm", "engine", "checkpoint", "autotuning"]


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("zerofit", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules  # a cycle raises, and is named


def test_folders_of_tests_mirror_those_of_the_core():
    def folders(root):
        return {path.parent.relative_to(root) for name in CORE for path in root.glob(f"{name}/*/__init__.py")}

    assert folders(REPOSITORY / "tests") == folders(REPOSITORY / "zerofit")


def test_files_that_the_guides_name_exist():
    files = {
        str(path.relative_to(REPOSITORY))
        for top in ("zerofit", "tests", "benchmarks")
        for path in (REPOSITORY / top).rglob("*.*")
    }
    for guide in ("docs/architecture.md", "CONTRIBUTING.md"):
        for name in re.findall(r"`([\w/]+\.(?:py|h|cpp|cu|txt))`", (REPOSITORY / guide).read_text()):
            assert any(f"/{file}".endswith(f"/{name}") for file in files), f"{guide} names {name}"
