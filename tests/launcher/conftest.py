import textwrap

import pytest

from zerofit.cli.main import main


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes train.py into the working folder, which is also the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def write(*parts):
        (tmp_path / "train.py").write_text("\n".join(map(textwrap.dedent, parts)))
        return "train.py"

    return write


@pytest.fixture
def launch(capfd):
    """In this process. Gives the exit code, the output and the errors."""

    def run(*arguments):
        try:
            code = main(["launch", *map(str, arguments)])
        except SystemExit as exit:
            code = exit.code
        return code, *capfd.readouterr()

    return run
