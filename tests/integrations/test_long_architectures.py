"""Tiling, sequence and expert parallelism on every architecture in transformers: a plain step, or a refusal by name."""

import pytest
import torch

from tests.integrations.kit import slow, started
from tests.support.architectures import architectures, batch_for, loss_of, trained_model
from tests.support.parity import weights_of
from tests.support.ranks import DEVICE
from zerofit import ZerofitError

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.skipif(DEVICE != "cpu", reason="the batches are")]
SETTINGS = {
    "tiling.loss": {"tiling": {"loss": True, "loss_tile_size": 3}},
    "tiling.mlp": {"tiling": {"mlp": True, "mlp_tile_size": 3}},
    "sequence_parallel_size": {"sequence_parallel_size": 2},
    "expert_parallel": {"expert_parallel": {"size": 2}},
}
# Sinks for attention; latent attention with shared experts; images that attend both ways.
SERVED = ["GptOssForCausalLM", "DeepseekV3ForCausalLM", "Gemma3ForConditionalGeneration"]


def model_of(name):
    """Two amplify fp32's rounding past the tolerance."""
    model = trained_model(name)
    if name.startswith(("CpmAnt", "MuseSpark")):
        model.double().set_experts_implementation("eager")
    return model


def own_loss(model, batch):
    return model(**batch, labels=batch["input_ids"]).loss


def loss_for(name, batch):
    """Its own, unless it wants labels of another kind."""
    try:
        return own_loss if own_loss(model_of(name), batch).dim() == 0 else loss_of
    except Exception:
        return loss_of


def refusal_or_check(two, name, key):
    batch = batch_for(name, 0)
    loss, plain = loss_for(name, batch), model_of(name)
    before = {key: value.detach().clone() for key, value in plain.named_parameters()}
    loss(plain, batch).backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()

    def run(rank):
        try:
            engine = started(model_of(name), SETTINGS[key])
            engine.backward(loss(engine, batch))
        except ZerofitError as error:
            return str(error)
        engine.step()
        return engine.full_state_dict()

    result, _ = two.run(run)
    if isinstance(result, str):
        assert key in result
        return result
    # The gradients of these untrained models range from 0.1 to 1000, and their rounding errors with them.
    largest = max((value - before[key]).abs().max().item() for key, value in plain.named_parameters())
    expected = weights_of(plain, plain.state_dict())
    torch.testing.assert_close(weights_of(plain, result), expected, rtol=1e-5, atol=2e-5 * largest)
    return None


@pytest.mark.parametrize("key", SETTINGS)
@pytest.mark.parametrize("name", [SERVED[0], *map(slow, SERVED[1:])])
def test_these_are_served(two, name, key):
    refusal = refusal_or_check(two, name, key)
    assert refusal is None or (name.startswith("Gemma3") and "finds no experts" in refusal)


@pytest.mark.parametrize("name", ["Llama4ForCausalLM", "DbrxForCausalLM"])
def test_experts_with_an_interface_of_their_own_are_served(two, name):
    assert refusal_or_check(two, name, "expert_parallel") is None


@pytest.mark.slow
@pytest.mark.parametrize("key", SETTINGS)
@pytest.mark.parametrize("name", [name for name in architectures() if name not in SERVED])
def test_every_other_is_served_or_refused_by_name(two, name, key, record_property):
    record_property("refusal", refusal_or_check(two, name, key))
