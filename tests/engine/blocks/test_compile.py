import copy

import pytest
import torch

from tests.support.models import TiedLanguageModel, next_token_loss
from tests.support.parity import Case, Turn, assert_same_weights, start_case, train_engine, train_plain
from tests.support.ranks import start
from tests.support.transports import TRANSPORTS
from zerofit import ConfigError

CASE = Case(TiedLanguageModel, next_token_loss, accumulation=2)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.slow
def test_blocks_compiled_by_inductor_match_plain_pytorch_in_one_graph(two, stage):
    def run(rank):
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        engine = start_case(CASE.but(config={"compile": True}), stage, rank, TRANSPORTS[0])
        weights = train_engine(engine, CASE)
        assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
        with engine.gathered():
            twin = copy.deepcopy(engine.module)
        loss = next_token_loss(engine, Turn(0, 0, 0))
        torch.testing.assert_close(next_token_loss(twin, Turn(0, 0, 0)), loss)
        return weights

    for weights in two.run(run):
        assert_same_weights(weights, train_plain(CASE, 2))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("what", ["model", "blocks"])
def test_users_own_compile_call_matches_plain_pytorch(two, stage, what):
    def run(rank):
        torch.compiler.reset()
        engine = start_case(CASE, stage, rank, TRANSPORTS[0])
        for module in [engine.module] if what == "model" else engine.module.blocks:
            module.compile(backend="aot_eager")
        return train_engine(engine, CASE)

    for weights in two.run(run):
        assert_same_weights(weights, train_plain(CASE, 2))


def test_unknown_backend_lists_the_known_ones(one):
    def run(rank):
        with pytest.raises(ConfigError, match=r'compile.backend is "inducter". Use one of .*inductor'):
            start(CASE.build(), {"compile": {"backend": "inducter"}})

    one.run(run)
