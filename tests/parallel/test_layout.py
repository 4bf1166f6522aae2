"""The named axes, against a plain grid of ranks."""

from unittest.mock import Mock, patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from real_hpc.parallel import groups
from real_hpc.parallel.layout import AXES, Layout, Place
from real_hpc.planning.plans.tables import CallRow, new_table

DEGREES = st.integers(1, 4)


def test_every_axis_is_a_field_wherever_a_layout_is_held():
    assert Place._fields == AXES
    assert Layout._fields == ("first_rank", *AXES, "ep", "zero3")
    assert set(Layout._fields) <= set(new_table(CallRow, 1).dtype.names)


@given(first_rank=st.integers(0, 9), degrees=st.tuples(DEGREES, DEGREES, DEGREES, DEGREES))
def test_ranks_lie_as_in_megatron(first_rank, degrees):
    layout = Layout(first_rank, *degrees)
    grid = np.array(layout.ranks).reshape(layout.pp, layout.dp, layout.cp, layout.tp)
    for (pp, dp, cp, tp), rank in np.ndenumerate(grid):
        place = Place(dp=dp, tp=tp, pp=pp, cp=cp)
        assert layout.place(rank) == place
        assert layout.rank(place) == rank
        assert layout.replica(dp) == grid[:, dp].flatten().tolist()
    for dim, axis in enumerate(("pp", "dp", "cp", "tp")):
        assert layout.groups_along(axis) == np.moveaxis(grid, dim, -1).reshape(-1, grid.shape[dim]).tolist()
    assert layout.copy_groups() == np.moveaxis(grid, 3, 1).reshape(layout.pp * layout.tp, -1).tolist()


def test_consecutive_ranks_of_a_stage_divide_the_experts():
    layout = Layout(first_rank=1, dp=2, tp=3, pp=2, ep=2)
    assert layout.expert_groups() == [[1, 2], [3, 4], [5, 6], [7, 8], [9, 10], [11, 12]]
    assert layout.expert_copy_groups() == [[1, 3, 5], [2, 4, 6], [7, 9, 11], [8, 10, 12]]
    assert [layout.expert_index(layout.place(rank)) for rank in layout.ranks] == [0, 1] * 6


def test_an_infer_call_opens_the_groups_over_which_it_later_reduces():
    """A communicator that opened later would take its memory when the device is full."""
    names = ("alone", "tp", "pp", "dp", "cp", "copies", "ep", "expert_copies")
    own = groups.ProcessGroups(
        Layout(dp=2, cp=2), Place(), ends=None, **{name: Mock(size=lambda: 1) for name in names}
    )
    reduce = Mock()
    with patch.multiple(groups, all_reduce=reduce, all_to_all=Mock(), open_links=Mock(), dist=Mock()):
        own.open(torch.device("cpu"), "infer")
        opened = {each.args[1] for each in reduce.call_args_list}
        own.reduce_over_mesh(torch.zeros(1))
    assert own.copies in opened == {each.args[1] for each in reduce.call_args_list}
