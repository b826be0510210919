import shutil

import pytest

from tests.checkpoint.importing.runs import FIXTURES
from tests.compat.conftest import aliased  # noqa: F401
from zerofit.checkpoint.importing.conversion import import_checkpoint


@pytest.fixture
def imported(tmp_path):
    """Gives the folder that a fixture was imported to."""

    def convert(name, **options):
        import_checkpoint(FIXTURES / name, tmp_path / name, **options)
        return tmp_path / name

    return convert


@pytest.fixture
def copy_of(tmp_path):
    """Gives a copy of a fixture that a test may damage."""
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / "source")
