import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from tests.support.models import VOCABULARY, TiedLanguageModel
from tests.support.parity import Case
from tests.support.ranks import DEVICE
from tests.support.saved_runs import collect_warnings
from tests.training.kit import Interrupted, engine_for
from zerofit import CheckpointError, ZerofitError
from zerofit.training import GradientStatistics

TOKENS = torch.randint(VOCABULARY, (13, 5), generator=torch.Generator().manual_seed(0), device="cpu")
LAYERS = ["blocks.0.up", "blocks.1.up", "blocks.2.up", "blocks.2.down"]


def model():
    """Its first block is frozen, and its last runs twice."""
    made = TiedLanguageModel()
    made.blocks[0].requires_grad_(False)
    made.blocks.append(made.blocks[2])
    return made


def token_loss(model, batch):
    tokens = batch[0]
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()), tokens[:, 1:].numel()


def by_hand(name, saved):
    """One backward pass for each example."""
    plain, vectors = Case(model).build().requires_grad_(True), []
    layer = plain.get_submodule(name)
    for row in TOKENS.to(DEVICE):
        loss, count = token_loss(plain, [row[None]])
        weight, bias = torch.autograd.grad(loss * count, [layer.weight, layer.bias])
        matrix = torch.cat([weight, bias[:, None]], 1).double().cpu()
        left, right = (
            saved.get(key, torch.eye(size)).double() for key, size in zip(("left", "right"), matrix.shape, strict=True)
        )
        vectors.append((left @ matrix @ right.T).flatten())
    return torch.stack([torch.outer(vector, vector) for vector in vectors]).mean(0).float()


@pytest.mark.parametrize(("projection", "recomputes"), [(None, False), (4, True)])
def test_statistics_match_per_example_gradients_across_a_resume(three, two, tmp_path, projection, recomputes):
    def collect(interrupt):
        engine = engine_for(model, activation_checkpointing={"enabled": recomputes})
        engine.load_checkpoint(tmp_path / "run")
        statistics = GradientStatistics(engine, ["*.up", "blocks.2.down"], projection=projection, on_host=recomputes)
        GradientStatistics(engine, "head")

        def after_batch():
            if interrupt:
                engine.save_checkpoint(tmp_path / "run")
                raise Interrupted

        try:
            statistics.add_dataset(TensorDataset(TOKENS[:2]), token_loss)
            statistics.add_dataset(TensorDataset(TOKENS[2:]), token_loss, after_batch)
        except Interrupted:
            return statistics.examples, sum(key.startswith("sum/") for key in statistics.state_dict())
        statistics.save(tmp_path / "out")
        return statistics.examples

    assert sorted(three.run(lambda _: collect(True))) == [(8, 1), (8, 1), (8, 2)]
    assert (two if recomputes else three).run(lambda _: collect(False))[0] == 13
    for name in LAYERS:
        saved = load_file(tmp_path / "out" / f"{name}.safetensors")
        expected, vectors = by_hand(name, saved), saved["eigenvectors"]
        assert len(expected) == (16 if projection else 19 * 8 if "up" in name else 7 * 20)
        for actual in (saved["mean"], vectors * saved["eigenvalues"] @ vectors.T):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * expected.abs().max())


def test_a_dataset_that_was_finished_before_the_save_is_not_counted_again(two, tmp_path):
    def collect(*parts):
        (engine := engine_for(model)).load_checkpoint(tmp_path)
        statistics, warnings = GradientStatistics(engine, "head"), collect_warnings()
        for part in parts:
            statistics.add_dataset(TensorDataset(part), token_loss)
        engine.save_checkpoint(tmp_path)
        return statistics.examples, len(warnings)

    assert two.run(lambda _: collect(TOKENS[:2]))[0] == (2, 0)
    assert two.run(lambda _: collect(TOKENS[:2], TOKENS[2:7]))[0] == (7, 1)
    assert two.run(lambda _: collect(TOKENS[7:]))[0] == (13, 0)


def test_bad_requests_name_the_cause_on_every_rank(two, tmp_path):
    (tmp_path / "file").touch()

    def ask(_rank):
        engine = engine_for(model)
        with pytest.raises(ZerofitError, match='"blocks.0.norm" matches no linear layer'):  # noqa: RUF043
            GradientStatistics(engine, ["blocks.0.norm"])
        with pytest.raises(ZerofitError, match="Pass `projection=`"):
            GradientStatistics(engine_for(lambda: torch.nn.Sequential(torch.nn.Linear(200, 200))), "0")
        statistics = GradientStatistics(engine, "head")
        with pytest.raises(ZerofitError, match="no statistics to save"):
            statistics.save(tmp_path)
        statistics.add([TOKENS[:2].to(DEVICE)], token_loss)
        with pytest.raises(CheckpointError, match="the sums are intact"):
            statistics.save(tmp_path / "file" / "out")
        return statistics.examples

    assert two.run(ask) == [4, 4]
