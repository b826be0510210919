"""The ordinary cases, at every stage and on 1, 2 and 3 ranks."""

import pytest
import torch

from tests.support.models import TiedLanguageModel, next_token_loss
from tests.support.parity import Case, adamw, assert_matches, assert_same_bits, every_stage, sgd, train_sharded
from tests.support.transports import TRANSPORTS

TIED = Case(TiedLanguageModel, next_token_loss, steps=4)


@every_stage
@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize(("accumulation", "clip"), [(1, 0.0), (3, 0.25)])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tied_model_matches_plain_pytorch(ranks, transport, stage, optimizer, accumulation, clip):
    assert_matches(ranks, TIED.but(optimizer=optimizer, accumulation=accumulation, clip=clip), stage, transport)


@pytest.mark.parametrize("prefetch", [0, 2, 16])
def test_prefetch_depth_does_not_change_a_bit(several, transport, prefetch):
    case = TIED.but(accumulation=2)
    other = case.but(config={"zero_optimization": {"prefetch_units": prefetch}})
    assert_same_bits(train_sharded(several, other, 3, transport), train_sharded(several, case, 3, transport))


@every_stage
def test_static_model_needs_no_exchange_of_intents(several, transport, stage):
    assert_matches(several, TIED.but(config={"communication": {"exchange_intents": False}}), stage, transport)


@every_stage
def test_float64_model_keeps_its_precision(two, stage):
    case = Case(lambda: TiedLanguageModel().double(), next_token_loss, clip=0.25)
    assert train_sharded(two, case, stage, TRANSPORTS[0])["head.weight"].dtype == torch.float64
    assert_matches(two, case, stage, TRANSPORTS[0])
