import cProfile
import json
import pstats
import resource
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerofit
from tests.conftest import REPOSITORY
from tests.parallel.test_tensor_parallel import MLP, even_stack, split
from tests.planner.test_planner import plan, stack  # noqa: F401
from tests.support.ranks import DEVICE, Ranks, after_task, start
from zerofit.comm.link import Link
from zerofit.comm.world import World

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="about gloo and a fake process group")


def test_a_step_on_1024_ranks_makes_no_more_calls_but_for_its_hops(private_op_cache):
    def count(size):
        from fake_world import count_calls, fake_world

        with fake_world(size):
            config = split(plan=MLP) | {"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}}
            engine, profile = zerofit.initialize(even_stack(depth=12), config), cProfile.Profile()
            for _ in range(4):
                profile.clear()
                profile.runcall(engine.train_batch, torch.ones(1, 7), lambda engine, x: engine(x).sum())
            engine.destroy()
        stats = pstats.Stats(profile).stats
        return count_calls(profile), sum(calls for (*_, name), (calls, *_) in stats.items() if name == "_agree")

    def compare(_rank):
        dist.destroy_process_group()
        sys.path.insert(0, str(REPOSITORY / "benchmarks"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        counts = count(16), count(128), count(1024)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * 1024  # a socket for each rank, in two groups
        return counts

    pool = Ranks(1)
    calls, hops = zip(*pool.run(compare)[0], strict=True)
    pool.close()
    assert hops == (5 * 4, 5 * 7, 5 * 10)  # five exchanges of log2(ranks) hops
    assert calls[2] - calls[1] == pytest.approx(calls[1] - calls[0], rel=0.05) and calls[2] < 1.1 * calls[0]


@pytest.mark.parametrize(
    "zero", [{}, {"zero_quantized_weights": True, "zero_quantized_gradients": True}, {"shard_size": 2}]
)
@pytest.mark.slow
def test_planned_traffic_between_hosts_is_what_ranks_send(four, plan, tmp_path, zero):  # noqa: F811
    settings = {
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3, **zero},
    }
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    flags = "--world-size=4 --gpus-per-node=2 --backend=gloo --device-memory=8GiB --input-shape=7 --json".split()
    rows = plan("tests.planner.test_planner:stack", *flags, "--config", tmp_path / "ds.json")[1]["rows"]
    row = next(row for row in rows if (row["stage"], row["shard_size"]) == (3, zero.get("shard_size")))

    def run(rank):
        after_task(mock.patch.object(World, "count_neighbours", lambda _: (2, True)))
        engine, sent, post, reduce = start(stack(), settings), Counter(), Link.post, dist.all_reduce

        def posting(link, sends, *rest):
            for peer, tensor in sends:
                sent[peer // 2 != rank // 2] += tensor.nbytes
            return post(link, sends, *rest)

        after_task(mock.patch.object(Link, "post", posting))
        # Between two ranks, an all-reduce sends the tensor once.
        after_task(
            mock.patch.object(dist, "all_reduce", lambda x, **k: sent.update({True: x.nbytes}) or reduce(x, **k))
        )
        for _ in range(3):
            sent.clear()
            engine.train_batch(torch.ones(2, 7), lambda engine, x: engine(x).sum())
        return [sent.total(), sent[True]]

    assert [row["traffic_per_step"]["network"], row["sent_to_other_hosts"]] == pytest.approx(four.run(run)[1], rel=0.05)


def test_the_planner_covers_tensor_sizes_and_groups(plan, tmp_path):  # noqa: F811
    from transformers import LlamaConfig

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 2}
    LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)
    flags = "--world-size=32 --gpus-per-node=8 --tensor-size 1 4 --device-memory=80GiB --seq-len=512 --json".split()
    answer = plan(tmp_path, *flags)[1]
    whole, parted = (next(r for r in answer["rows"] if (r["tensor_size"], r["stage"]) == (size, 0)) for size in (1, 4))
    assert (
        parted["device"]["weights"] == pytest.approx(whole["device"]["weights"] / 4, rel=0.01) and not answer["notes"]
    )
    assert parted["device"]["activations"] < whole["device"]["activations"] / 2
    # Ten all-reduces of the hidden states, in bf16: four in each block, the embedding's and the head's.
    assert parted["sent_in_tensor_group"] == pytest.approx(10 * 2 * 3 / 4 * 512 * 1024 * 2, rel=0.01)
    assert {(row["tensor_size"], row["shard_size"]) for row in answer["rows"]} == {(1, None), (1, 8), (4, None), (4, 2)}
