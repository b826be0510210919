"""Every causal and vision-language architecture in transformers: load, one step at stage 3, and export."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.integrations.kit import (
    export_with_command,
    files_in,
    notices,
    on_meta,
    started,
    streamed,
    tensors_in,
)
from tests.support.architectures import architectures, batch_for, loss_of, model_class, trained_model
from tests.support.parity import assert_same_bits, assert_same_weights, weights_of
from tests.support.ranks import DEVICE

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.skipif(DEVICE != "cpu", reason="the batches are")]
# Fused experts, a renamed head, and a vision tower under another prefix with a tied head.
REPRESENTATIVE = ["MixtralForCausalLM", "GPTNeoXForCausalLM", "Gemma3ForConditionalGeneration"]


def one_plain_step(model, batches):
    losses = [loss_of(model.train(), batch) for batch in batches]
    for loss in losses:
        (loss / len(losses)).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return [loss.item() for loss in losses]


def config_in(folder):
    """Without the parts' types, which only `from_pretrained` fills in."""
    text = (folder / "config.json").read_text()
    return json.loads(text)["dtype"], json.loads(text, object_hook=lambda config: config | {"dtype": None})


def check(two, folder, name):
    kind, batches = model_class(name), [batch_for(name, rank) for rank in range(2)]
    trained_model(name).save_pretrained(folder / "hub")
    plain = kind.from_pretrained(folder / "hub")
    for key, parameter in on_meta(kind, folder / "hub").named_parameters():
        plain.get_parameter(key).requires_grad_(parameter.requires_grad)  # from_pretrained thaws what __init__ froze
    for parameter in plain.parameters():
        parameter.data = parameter.data.clone()  # in the file's mapping it is not aligned, and so rounds differently
    loaded = {key: value.clone() for key, value in plain.state_dict().items()}
    buffers = {key: buffer.clone() for key, buffer in plain.named_buffers()}
    save_file({key: value.contiguous() for key, value in loaded.items()}, folder / "state_dict.safetensors")

    def run(rank):
        as_state_dict = started(on_meta(kind, folder / "hub"), weights=folder / "state_dict.safetensors")
        assert_same_bits(as_state_dict.full_state_dict(), loaded)
        as_state_dict.destroy()
        said = notices()
        engine = started(on_meta(kind, folder / "hub").train(), weights=folder / "hub")
        assert_same_bits(engine.full_state_dict(), loaded)
        assert_same_bits(dict(engine.module.named_buffers()), buffers)
        engine.backward(loss := loss_of(engine, batches[rank]))
        engine.step()
        engine.export(folder / "export")
        engine.save_checkpoint(folder / "run")
        assert not [notice for notice in said if "weights:" in notice or "export" in notice]
        return loss.item(), engine.full_state_dict(), dict(streamed(engine))

    losses, (trained, _), (by_hub_name, _) = zip(*two.run(run), strict=True)
    assert list(losses) == pytest.approx(one_plain_step(plain, batches), rel=1e-6)
    assert any(not torch.equal(value, loaded[key]) for key, value in trained.items())
    assert_same_weights(weights_of(plain, trained), weights_of(plain, plain.state_dict()))

    plain.load_state_dict(trained)
    plain.save_pretrained(folder / "saved")
    assert_same_bits(tensors_in(folder / "export"), tensors_in(folder / "saved"))
    assert_same_bits(by_hub_name, tensors_in(folder / "saved"))
    assert config_in(folder / "export") == config_in(folder / "saved")
    export_with_command(folder / "run", folder / "offline")
    assert files_in(folder / "offline") == files_in(folder / "export")


@pytest.mark.parametrize("name", REPRESENTATIVE)
def test_an_architecture_loads_steps_and_exports_as_in_transformers(two, tmp_path, name):
    check(two, tmp_path, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in architectures() if name not in REPRESENTATIVE])
def test_every_other_architecture_does_too(two, tmp_path, name):
    check(two, tmp_path, name)
