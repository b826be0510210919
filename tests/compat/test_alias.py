"""`import deepspeed` under `install()` and `--as-deepspeed`."""

import importlib
import json
import os
import subprocess
import sys

import pytest

from tests.launcher.conftest import launch, script  # noqa: F401
from zerofit.compat import deepspeed, surface


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_every_offered_name_resolves():
    for path, names in surface.MODULES.items():
        module = importlib.import_module(f"zerofit.compat.deepspeed.{path}".rstrip("."))
        assert all(getattr(module, name) is not None for name in names)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("deepspeed.init_inference", "deepspeed.init_inference. It has no inference kernels"),
        ("from zerofit.compat.deepspeed import init_inference", "model.generate()"),
        ("import zerofit.compat.deepspeed.compression.compress", "deepspeed.compression.compress. Compress or"),
        ("from zerofit.compat.deepspeed.ops.adam import OnebitAdam", "Use AdamW or Lamb"),
        ("from zerofit.compat.deepspeed.pipe import PipelineModule", "takes the model as it is"),
        ("deepspeed.utils.unheard_of", "docs/migrating.md"),
    ],
)
def test_a_name_that_is_not_offered_says_what_to_use(code, words):
    with pytest.raises((AttributeError, ImportError), match="zerofit does not offer") as caught:
        exec(code, {"deepspeed": deepspeed})
    assert words in str(caught.value)


def test_install_says_so_once_and_is_found_without_loading_torch():
    ran = python(
        "import zerofit, sys, importlib.metadata as m, importlib.util as u\n"
        "zerofit.compat.install(); zerofit.compat.install(); import deepspeed\n"
        "print(m.version('deepspeed'), deepspeed.__version__, u.find_spec('deepspeed').origin, 'torch' in sys.modules)"
    )
    assert ran.stdout == f"{surface.VERSION} {surface.VERSION} zerofit False\n"
    assert ran.stderr.count("\n") == 1 and "`import deepspeed` gives zerofit" in ran.stderr


@pytest.mark.parametrize("name", ["deepspeed", "transformers", "accelerate"])
def test_install_refuses_to_come_late(name):
    ran = python(f"import sys, zerofit; sys.modules[{name!r}] = sys; zerofit.compat.install()")
    assert ran.returncode and f"too late: {name} has been imported" in ran.stderr


WORKER = """
import json, multiprocessing, sys
import deepspeed

def version():
    return deepspeed.__version__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps([sys.argv[1:], pool.apply(version), sys.marked]))
"""


@pytest.mark.parametrize(("flags", "arguments"), [([], ["--local_rank=0", "x"]), (["--no_local_rank"], ["x"])])
def test_the_flag_reaches_spawned_children_and_keeps_the_users_sitecustomize(
    launch,  # noqa: F811
    script,  # noqa: F811
    tmp_path,
    flags,
    arguments,
):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.marked = True")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    code, out, err = launch("--as-deepspeed", *flags, "--env", f"PYTHONPATH={path}", script(WORKER), "x")
    assert (code, json.loads(out[out.index("[[") :])) == (0, [arguments, surface.VERSION, True])
    assert err.count("gives zerofit") == 1
