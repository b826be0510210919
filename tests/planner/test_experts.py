"""The planner under expert parallelism, against the bytes that a real step hands to its transport."""

import json
from unittest import mock

import pytest
import torch

from tests.planner.test_planner import plan, row_of  # noqa: F401
from tests.support.language_models import VOCABULARY, language_model
from tests.support.ranks import after_task, start
from tests.support.transports import LateTransport, use_transport

TOKENS = 256
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_local_experts": 8, "output_router_logits": False}


def settings(size):
    return {"optimizer": {"type": "AdamW"}, "bf16": {"enabled": size == 4}, "expert_parallel": {"size": size}}


def planned(plan, folder, size, *flags):  # noqa: F811
    language_model("mixtral", **SHAPE).config.save_pretrained(folder)
    (folder / "ds.json").write_text(json.dumps(settings(size)))
    flags = "--device-memory=8GiB", f"--seq-len={TOKENS}", "--config", folder / "ds.json", "--json", *flags
    return plan(folder, *flags)[1]


def count_sent():
    """On a rank. By kind, the bytes for other ranks."""
    sent = {"weights": 0, "tokens": 0}

    def count(name, kind, size_of):
        method = getattr(LateTransport, name)

        def counting(transport, *arguments):
            sent[kind] += size_of(transport.link, *arguments)
            return method(transport, *arguments)

        after_task(mock.patch.object(LateTransport, name, counting))

    for name in ("all_gather", "reduce_scatter"):
        count(name, "weights", lambda link, full, *_: full.nbytes * (link.size - 1) // link.size)
    count("exchange", "tokens", lambda link, rows, sizes, *_: (sum(sizes) - sizes[link.rank]) * rows.element_size())
    return sent


@pytest.mark.parametrize(("size", "recomputed"), [(2, False), (4, True)])
def test_bytes_and_traffic_are_those_of_a_real_step(four, plan, tmp_path, size, recomputed):  # noqa: F811
    answer = planned(plan, tmp_path, size, "--world-size=4")
    row = row_of(answer, 3, recomputation=recomputed)

    def run(rank):
        more = {"zero_optimization": {"stage": 3}, "activation_checkpointing": {"enabled": recomputed}}
        torch.manual_seed(rank)
        engine = start(
            language_model("mixtral", **SHAPE), settings(size) | more | {"communication": use_transport("late")}
        )
        for step in range(3):
            sent = count_sent() if step == 2 else None
            tokens = torch.randint(VOCABULARY, (1, TOKENS))
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
        return sent, {each.kind: each.measured for each in engine.memory_report().rows}

    sent, held = zip(*four.run(run), strict=True)
    assert not answer["notes"] and row["device"]["activations"] > 0
    assert sent[0]["weights"] == row["traffic_per_step"]["network"]
    assert sum(each["tokens"] for each in sent) / 4 == pytest.approx(row["sent_in_tensor_group"], rel=0.1)
    for kind in ("weights", "gradients", "master"):
        assert held[0].get(kind, 0) == row["device"].get(kind, 0)


def test_tokens_leave_a_host_only_if_the_group_does_and_groups_that_cannot_hold_it_are_left_out(plan, tmp_path):  # noqa: F811
    inside, across = (planned(plan, tmp_path, size, "--world-size=8", "--gpus-per-node=4") for size in (4, 8))
    assert {row["shard_size"] for row in inside["rows"]} == {None, 4}
    assert {row["shard_size"] for row in across["rows"]} == {None}
    for answer, share in ((inside, 0), (across, 4 / 7)):
        one, two = (row_of(answer, 3, micro_batch=micro) for micro in (1, 2))
        more = two["sent_to_other_hosts"] - one["sent_to_other_hosts"]
        assert more == pytest.approx(share * one["sent_in_tensor_group"], abs=1)
