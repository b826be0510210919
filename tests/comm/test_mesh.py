"""The mesh's arithmetic, against torch's own indexing of a grid."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from zerofit.config.mesh import MeshShape

AXES = ["replicate", "expert", "shard", "tensor"]


@given(st.lists(st.integers(1, 3), min_size=4, max_size=4), st.frozensets(st.sampled_from(AXES)))
def test_groups_are_the_grids_slices_along_their_axes(sizes, axes):
    shape = MeshShape(**dict(zip(AXES, sizes, strict=True)))
    grid = torch.arange(shape.size(AXES), device="cpu").view(sizes)
    last = sorted(range(4), key=lambda dimension: AXES[dimension] in axes)
    expected = grid.permute(last).reshape(-1, shape.size(axes)).tolist()
    assert shape.groups(axes) == expected
    assert all(shape.index(rank, axes) == index for group in expected for index, rank in enumerate(group))
