from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.models import Block, Stack, TiedLanguageModel
from zerofit.zero.plan.layout import ALIGNMENT, Layout
from zerofit.zero.plan.owners import balance
from zerofit.zero.plan.units import find_units

layouts = st.builds(Layout.pack, st.lists(st.integers(0, 200), min_size=1, max_size=8), st.integers(1, 9))


@given(layouts)
def test_each_element_is_in_exactly_one_ranks_fragments(layout):
    found = [[] for _ in layout.sizes]
    for rank in range(layout.ranks):
        shard = range(layout.size)[layout.shard(rank)]
        for position, in_parameter, in_span in layout.fragments(layout.shard(rank)):
            assert in_span.start % ALIGNMENT == 0
            assert shard[in_span] == range(layout.size)[layout.span(position)][in_parameter]
            found[position] += range(layout.sizes[position])[in_parameter]
    assert found == [list(range(size)) for size in layout.sizes]


@given(layouts)
def test_parameters_and_padding_tile_the_buffer(layout):
    spans = [*map(layout.span, range(len(layout.sizes))), *layout.padding()]
    assert sorted(at for span in spans for at in range(layout.size)[span]) == list(range(layout.size))
    for position in range(len(layout.sizes)):
        assert all(layout.position_at(at) == position for at in range(layout.size)[layout.span(position)])


@given(st.lists(st.integers(0, 1000), min_size=1), st.integers(1, 9))
def test_no_owner_has_more_than_the_mean_and_one_tensor(costs, ranks):
    owners = balance(costs, ranks)
    loads = [sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == rank) for rank in range(ranks)]
    assert sum(loads) == sum(costs) and max(loads) <= sum(costs) / ranks + max(costs)


def names(model):
    return [unit.name for unit in find_units(model)[1:]]


def test_each_child_of_a_module_list_is_a_unit_and_tied_weights_are_in_the_root():
    root, *blocks = find_units(TiedLanguageModel())
    assert list(root.parameters) == ["embedding.weight"]
    assert [block.name for block in blocks] == ["blocks.0", "blocks.1", "blocks.2"]


def test_weight_tied_across_blocks_moves_to_the_root():
    model = Stack()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    assert "blocks.0.up.weight" in find_units(model)[0].parameters


def test_an_expert_is_never_a_unit():
    def mixture():
        block = Block()
        block.experts = nn.ModuleList(Block() for _ in range(4))
        return block

    assert names(Stack(depth=2, block=mixture)) == ["blocks.0", "blocks.1"]


def test_lists_of_lists_are_cut_at_the_modules_that_can_run():
    model = Stack(depth=2, block=lambda: nn.ModuleList([Block(), Block()]))
    assert names(model) == ["blocks.0.0", "blocks.0.1", "blocks.1.0", "blocks.1.1"]


def test_model_without_a_list_is_cut_by_size():
    model = nn.Sequential(nn.Linear(7, 7), nn.Sequential(*(Block() for _ in range(6))), nn.PReLU())
    assert names(model) == ["0", *(f"1.{index}" for index in range(6))]
