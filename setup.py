"""With ZEROFIT_PREBUILD=1, compiles the CPU ops into the wheel, for machines that have no compiler.

The metadata is in pyproject.toml.
"""

import os
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py


class BuildWithOps(build_py):
    def run(self) -> None:
        super().run()
        sys.path.insert(0, str(Path(__file__).parent))
        from zerofit.ops import builder, toolchain

        folder = Path(self.build_lib, "zerofit", "ops", builder.PREBUILT.name)
        folder.mkdir(exist_ok=True)
        for recipe in (*map(toolchain.cpu_recipe, toolchain.instruction_sets()), toolchain.io_recipe()):
            builder.build(recipe, toolchain.find_cxx(), folder / builder.library_name(recipe))


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


if os.environ.get("ZEROFIT_PREBUILD") == "1":
    setup(cmdclass={"build_py": BuildWithOps}, distclass=PlatformDistribution)
else:
    setup()
