"""What the tests of Hub models share."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.architectures import model_class, trained_model
from tests.support.ranks import start
from tests.support.saved_runs import collect_warnings
from zerofit import ZerofitError
from zerofit.cli.main import main
from zerofit.engine.build import builder

STAGE_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "optimizer": {"type": "SGD", "params": {"lr": 1.0}},
    "gradient_clipping": 0,
}


def slow(*values):
    """A row of a matrix that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def on_meta(kind, folder, **options):
    """The model that a folder's config describes."""
    config = kind.config_class.from_pretrained(folder, **options)
    with torch.device("meta"):
        return kind(config)


def started(model, config=None, **options):
    return start(model, STAGE_3 | (config or {}), **options)


def streamed(engine, dtype=None):
    return engine.full_weights(dtype)


def tensors_in(folder, pattern="model*.safetensors"):
    return {key: value for file in folder.glob(pattern) for key, value in load_file(file).items()}


def json_in(path):
    return json.loads(path.read_text())


def export_with_command(run, folder, *flags):
    assert main(["checkpoint", "export", str(run), str(folder), *flags]) == 0


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def notices():
    """On a rank: a list that fills with what zerofit logs, even if it has said it before."""
    builder.say_once.cache_clear()
    return collect_warnings()


def refusal(function, *arguments, **options):
    """The error's text. It is caught on the rank, so that the pool lives on."""
    with pytest.raises(ZerofitError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def saved(name, folder, **options):
    """The state_dict of a model that now lies in the folder."""
    (model := trained_model(name)).save_pretrained(folder, **options)
    return dict(model.state_dict())


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "changed.safetensors")
    (folder / "changed.safetensors").replace(folder / "model.safetensors")


def load(ranks, name, folder, wrap=lambda model: model, **options):
    """The last rank's weights, and rank 0's notices."""

    def run(rank):
        said = notices()
        engine = started(wrap(on_meta(model_class(name), folder, **options)), weights=folder)
        return engine.full_state_dict(), " ".join(notice for notice in said if "weights:" in notice)

    results = ranks.run(run)
    return results[-1][0], results[0][1]


def refused(ranks, name, folder, wrap=lambda model: model, **options):
    (error,) = set(
        ranks.run(lambda _: refusal(started, wrap(on_meta(model_class(name), folder, **options)), weights=folder))
    )
    return error


def lora(**options):
    def wrap(model):
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))

    return wrap
