"""The cuts and the schedules, with no processes."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.language_models import language_model, with_lora
from tests.support.mixtures import FAMILIES
from tests.support.models import Stack
from tests.support.pipelines import SCHEDULES, VisionTransformer
from zerofit.config import load_config
from zerofit.integrations.hugging_face import pipeline as hugging_face
from zerofit.parallel.pipeline.plan import balanced, make_pipeline_plan
from zerofit.parallel.pipeline.schedule import Action, Receive, Schedule, Send


def plan_of(model, stages=4, **section):
    return make_pipeline_plan(model, load_config({"pipeline": {"stages": stages, **section}}), hugging_face)


def outside_blocks(model):
    plan = plan_of(model)
    inside = {parameter for block in plan.blocks for parameter in block.parameters()}
    return {name: plan.stages_of[each] for name, each in model.named_parameters() if each not in inside}


def schedule_of(name, stages, micro_batches, virtual_stages=2, trains=True):
    section = {"stages": stages, "schedule": name} | (
        {"virtual_stages": virtual_stages} if name == "interleaved" else {}
    )
    return Schedule.of(load_config({"pipeline": section}).pipeline, micro_batches, trains=trains)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=8), st.integers(2, 4))
def test_no_other_cuts_have_a_smaller_largest_stage(work, parts):
    def largest(starts):
        return max(sum(work[start:stop]) for start, stop in itertools.pairwise([*starts, None]))

    if parts <= len(work):
        every = itertools.combinations(range(1, len(work)), parts - 1)
        assert largest(balanced(work, parts)) == min(largest([0, *cuts]) for cuts in every)


@pytest.mark.parametrize(("vocabulary", "cut"), [(8, 6), (800, 8)])
def test_a_large_head_takes_the_place_of_blocks_and_a_table_hardly_any(vocabulary, cut):
    """800 words are the weights of 4.1 blocks."""
    assert plan_of(language_model(num_hidden_layers=12, vocab_size=vocabulary), 2).starts == [0, cut]


def test_only_the_chosen_experts_count():
    options = FAMILIES["mixtral"] | {"num_hidden_layers": 4, "num_local_experts": 64, "vocab_size": 1000}
    assert plan_of(language_model("mixtral", **options), 2).starts == [0, 3]


def test_cuts_are_given_by_number_or_by_name():
    assert plan_of(Stack(depth=6), 3, cuts=[1, "blocks.5"]).starts == [0, 1, 5]


def test_weights_outside_the_blocks_go_by_their_use_and_not_their_declaration():
    first, last = (0,), (3,)
    ends = {name.partition(".")[0]: stages for name, stages in outside_blocks(VisionTransformer()).items()}
    assert ends == {"token": first, "positions": first, "patches": first, "norm": last, "head": last}
    with torch.device("meta"):
        adapted = outside_blocks(with_lora(language_model(num_hidden_layers=4)))
        tied = outside_blocks(language_model("gpt2", n_layer=4))
    assert list(adapted.values()) == [first, last, last]
    assert list(tied.values()) == [(0, 3), first, last, last]


def test_without_a_source_both_ends_have_them():
    scope = {"Stack": Stack}
    exec("class Typed(Stack):\n  def forward(self, x): return Stack.forward(self, x)", scope)
    assert set(outside_blocks(scope["Typed"]()).values()) == {(0, 3)}


@given(st.sampled_from(SCHEDULES), st.integers(2, 5), st.integers(0, 13), st.integers(2, 3), st.booleans())
def test_every_schedule_ends_even_if_each_send_blocks_until_it_is_received(name, stages, count, virtual, trains):
    schedule = schedule_of(name, stages, count, virtual, trains)
    programs, done, arrived = [schedule.program_of(stage) for stage in range(stages)], set(), set()
    last_done = [None] * stages
    while any(programs):
        left = sum(map(len, programs))
        for stage, program in enumerate(programs):
            step = program[0] if program else None
            if type(step) is Action:
                assert step in arrived or not schedule.needs(step)
                earlier = {"backward": "forward", "weights": "backward"}.get(step.kind)
                assert not earlier or step._replace(kind=earlier) in done
                done.add(last := program.pop(0))
                last_done[stage] = last
            elif type(step) is Send and [(type(s), *s) for s in programs[step.peer][:1]] == [
                (Receive, step.action, stage)
            ]:
                assert last_done[stage] == schedule.needs(step.action)
                arrived.add(step.action), program.pop(0), programs[step.peer].pop(0)
        assert sum(map(len, programs)) < left, "all stages wait"
    passes = {
        Action(kind, v, m)
        for kind in ("forward", "backward")[: 1 + trains]
        for v in range(stages * schedule.per_stage)
        for m in range(count)
    }
    assert done >= passes


@pytest.mark.parametrize(("stages", "count"), [(2, 4), (4, 8), (8, 32)])
def test_stages_idle_as_little_as_the_papers_say(stages, count):
    """Narayanan et al. (2021) for the first two, and ZB-H1 of Qi et al. (2023)."""
    for name, bubble in {"1f1b": stages - 1, "interleaved": (stages - 1) / 2, "zero_bubble": (stages - 1) / 3}.items():
        assert schedule_of(name, stages, count).idle_share == pytest.approx(bubble / (bubble + count))
    assert [schedule_of("1f1b", stages, count).most_in_flight(at) for at in range(stages)] == [*range(stages, 0, -1)]
