"""Liger's Triton kernels, which read raw pointers and write to their inputs. On a GPU transformers takes its norms by
default, and Trainer's `use_liger_kernel` takes all. The oracle has the same kernels."""

import functools
import importlib.util

import pytest

from tests.support.language_models import FUSED_ATTENTION, RECOMPUTED, TILING, case_of, language_model
from tests.support.parity import assert_same_weights, train_plain, train_sharded
from tests.support.ranks import DEVICE, Ranks
from tests.support.transports import LATE

pytestmark = pytest.mark.skipif(
    DEVICE == "cpu" or not importlib.util.find_spec("liger_kernel"), reason="needs a GPU and liger-kernel"
)
HOST = {"device": "cpu"}
CONFIGS = {
    "stage 3": ({}, 2),
    "offloaded": ({"zero_optimization": {"offload_optimizer": HOST, "offload_param": HOST}} | RECOMPUTED, 2),
    "kept products": ({"activation_checkpointing": {"enabled": True, "keep": "matmuls"}}, 2),
    "tiled": (TILING | RECOMPUTED, 2),
    "split sequences": ({"sequence_parallel_size": 2}, 1),
    "split layers": ({"tensor_parallel": {"size": 2}}, 1),
    "split layers and norms": ({"tensor_parallel": {"size": 2, "sequence_parallel": True}}, 1),
    "pipeline": ({"pipeline": {"stages": 2}}, 1),
}


def with_liger(everything):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = language_model(hidden_size=32, use_cache=False, **FUSED_ATTENTION)
    apply_liger_kernel_to_llama(model=model, rope=everything, swiglu=everything, fused_linear_cross_entropy=everything)
    return model


@pytest.fixture(scope="module", params=[False, True], ids=["norms", "everything"])
def patched(request):
    """Ranks of its own, since Liger also patches transformers' modules."""
    yield (ranks := Ranks(2)), request.param
    ranks.close()


@pytest.mark.parametrize("name", CONFIGS)
def test_weights_match(patched, name):
    (ranks, everything), (config, batches) = patched, CONFIGS[name]
    case = case_of(config=config).but(model=functools.partial(with_liger, everything), accumulation=2)
    if "tensor_parallel" in config and everything:  # the fused loss reads the head's weight
        with pytest.raises(AssertionError, match=r"lm_head\.weight is split over a tensor-parallel group"):
            train_sharded(ranks, case, 3, LATE)
    else:
        assert_same_weights(train_sharded(ranks, case, 3, LATE), ranks.run(lambda _: train_plain(case, batches))[0])
