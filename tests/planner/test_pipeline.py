"""The planner in a pipeline, against what the ranks of a real step hold and send."""

import json
from unittest import mock

import pytest
import torch

from tests.integrations.kit import slow as slow_row
from tests.planner.test_planner import plan, row_of  # noqa: F401
from tests.support.language_models import VOCABULARY, language_model
from tests.support.ranks import DEVICE, after_task, start
from tests.support.sampling import slow
from tests.support.transports import LateTransport, use_transport
from zerofit.autotuning.tracing.memory import MemoryTracer

TOKENS = 256
SHAPE = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 8, "use_cache": False}
OTHERS = [(4, "1f1b", 1), (2, "1f1b", 3), (2, "zero_bubble", 3), *((2, "interleaved", stage) for stage in (1, 2, 3))]

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it counts what a double of the transport gets")


def planned(plan, folder, settings, *flags, tied=False):  # noqa: F811
    language_model(**SHAPE, tie_word_embeddings=tied).config.save_pretrained(folder)
    (folder / "ds.json").write_text(json.dumps(settings))
    return plan(folder, "--device-memory=8GiB", f"--seq-len={TOKENS}", "--config", folder / "ds.json", *flags)


def count_sent():
    """On a rank."""
    sent = {"network": 0, "stages": 0}

    def count(name, kind, share):
        method = getattr(LateTransport, name)

        def counting(transport, tensor, *arguments):
            sent[kind] += tensor.nbytes * share(transport.link.size)
            return method(transport, tensor, *arguments)

        after_task(mock.patch.object(LateTransport, name, counting))

    for name, times in (("all_gather", 1), ("reduce_scatter", 1), ("start_all_reduce", 2)):
        count(name, "network", lambda ranks, times=times: times * (ranks - 1) / ranks)
    count("send", "stages", lambda _: 1)
    return sent


@pytest.mark.parametrize("recomputed", [False, *slow(True)])
@pytest.mark.parametrize(("stages", "schedule", "stage"), [(4, "zero_bubble", 0), *(slow_row(*row) for row in OTHERS)])
def test_memory_and_traffic_are_those_of_a_real_step(four, plan, tmp_path, stages, schedule, stage, recomputed):  # noqa: F811
    settings = {
        "optimizer": {"type": "AdamW"},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 8,
        "pipeline": {"stages": stages, "schedule": schedule},
    }
    answer = planned(plan, tmp_path, settings, "--world-size=4", "--json", tied=True)[1]
    row = row_of(answer, stage, micro_batch=2, recomputation=recomputed)

    def run(_rank):
        more = {"zero_optimization": {"stage": stage}, "activation_checkpointing": {"enabled": recomputed}}
        more["communication"] = use_transport("late")
        engine = start(language_model(**SHAPE, tie_word_embeddings=True), settings | more)
        tokens, tracer = torch.arange(16 * TOKENS).view(16, -1) % VOCABULARY, MemoryTracer([], {}, engine.device)
        for step in range(3):
            if step == 2:
                sent = count_sent()
                tracer.begin()
            engine.train_batch(tokens, lambda engine, each: engine(each, labels=each).loss)
        tracer.end()
        return engine.memory_report().planned, int(tracer.timeline(1, 0).live.sum(1).max()), sent

    states, activations, sent = zip(*four.run(run), strict=True)
    fullest = row["fullest_stage"] * 4 // stages
    assert (
        sum(size for kind, size in row["device"].items() if kind not in ("activations", "runtime")) == states[fullest]
    )
    assert row["device"]["activations"] == pytest.approx(max(activations), rel=0.15)
    assert row["sent_between_stages"] == sum(each["stages"] for each in sent) / 4
    assert row["traffic_per_step"]["network"] == pytest.approx(sum(each["network"] for each in sent) / 4, rel=0.1)


def test_only_activations_leave_a_host_that_has_one_stage(plan, tmp_path):  # noqa: F811
    flags = "--world-size=8", "--gpus-per-node=4", "--pipeline-stages", 1, 2, 4
    rows = planned(plan, tmp_path, {"optimizer": {"type": "AdamW"}}, *flags, "--json")[1]["rows"]
    two, four = (row_of({"rows": [row for row in rows if row["pipeline_stages"] == n]}, 3) for n in (2, 4))
    assert (two["accumulation"], two["idle_share"]) == (8, pytest.approx(1 / 9))
    assert two["sent_to_other_hosts"] == two["sent_between_stages"] == 8 * TOKENS * 32 * 4
    assert four["sent_to_other_hosts"] == four["sent_between_stages"] / 3  # one of the three cuts


def test_the_table_names_the_cuts_and_too_few_micro_batches_are_refused(plan, tmp_path):  # noqa: F811
    code, text = planned(plan, tmp_path, {"pipeline": {"stages": 2}}, "--world-size=2", "--table")
    assert not code and "the runs of blocks have 4, 4" in text and "1 x 8, 11% idle" in text
    code, text = planned(plan, tmp_path, {"pipeline": {"stages": 4}, "train_batch_size": 2}, "--world-size=4")
    assert code and "needs at least 4 micro-batches" in text
