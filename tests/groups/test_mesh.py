import pytest
import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from pgcollection import (
    GridError,
    build_process_group_collection,
    destroy_process_group_collection,
    ensure_expt_dp,
    from_device_mesh,
    to_device_mesh,
    validate_process_groups,
)
from pgcollection.testing import run_on_ranks
from tests.fake_backend import fake_world
from tests.groups.oracle import recorded_calls


@pytest.mark.parametrize("order", ["tp-dp", "dp-tp"])
def test_a_dtensor_redistributes_over_the_collections_own_groups(order):
    def rank():
        groups, _ = build_process_group_collection(2, order=order, share_communicators=True)
        count = dist.get_pg_count()
        mesh = to_device_mesh(groups, ("dp", "tp"))
        whole = torch.arange(16.0).view(4, 4)
        tensor = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        assert tensor.to_local().equal(
            whole.chunk(2)[groups.dp.rank()].chunk(2, 1)[groups.tp.rank()]
        )
        rows = tensor.redistribute(placements=[Replicate(), Shard(0)]).to_local()
        assert rows.equal(whole.chunk(2)[groups.tp.rank()])
        back = from_device_mesh(mesh)
        assert vars(back) == {"dp": groups.dp, "tp": groups.tp, "dp_cp": groups.dp}
        assert to_device_mesh(groups)["tp"].get_group() is groups.tp
        assert to_device_mesh(groups, ["dp"]).get_group() is groups.dp
        assert dist.get_pg_count() == count

    run_on_ranks(rank, 4, timeout=120)


def test_torchs_own_mesh_makes_the_round_trip():
    with fake_world(5, 8):
        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
        groups = from_device_mesh(mesh)
        validate_process_groups(groups)
        assert to_device_mesh(groups).mesh.equal(mesh.mesh)


def test_a_mesh_that_leaves_cp_out_does_not_pass_dp_off_as_dp_cp():
    with fake_world(5, 8):
        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("dp", "cp", "tp"))
        for part in (mesh, mesh["dp", "tp"], to_device_mesh(from_device_mesh(mesh), ["dp"])):
            assert "dp_cp" not in vars(from_device_mesh(part))


def test_axes_must_have_an_order():
    with fake_world(0, 4), recorded_calls(), pytest.raises(TypeError, match="order of a set"):
        to_device_mesh(build_process_group_collection(2)[0], {"dp", "tp"})


def test_a_dense_models_one_rank_expt_dp_does_not_stand_in_the_way():
    with fake_world(0, 4), recorded_calls():
        grid, _ = build_process_group_collection(2)
        groups = ProcessGroupCollection(tp=grid.tp, dp=grid.dp, dp_cp=grid.dp_cp)
        ensure_expt_dp(groups)
        groups.ep = grid.ep
        assert to_device_mesh(groups).mesh.tolist() == [[0, 1], [2, 3]]


def test_groups_that_form_no_mesh_are_refused():
    with fake_world(0, 4), recorded_calls():
        groups, _ = build_process_group_collection(2)
        with pytest.raises(GridError, match="do not span 4 distinct ranks"):
            to_device_mesh(groups, ("tp", "mp"))
        with pytest.raises(GridError, match="are swapped"):
            to_device_mesh(ProcessGroupCollection(tp=groups.dp, dp=groups.tp))
        with pytest.raises(GridError, match="regular strides"):
            to_device_mesh(ProcessGroupCollection(tp=groups.tp, dp=dist.new_group([0, 3])))

        ranks = torch.arange(4).view(2, 2)
        swapped = DeviceMesh.from_group(
            [groups.tp, groups.dp], "cpu", ranks, mesh_dim_names=("dp", "tp")
        )
        with pytest.raises(GridError, match=r"dp group has ranks 0-1, but .* is \[0, 2\]"):
            from_device_mesh(swapped)
        with pytest.raises(GridError, match="'dp_shard' is not a field"):
            from_device_mesh(DeviceMesh.from_group(groups.dp, "cpu", mesh_dim_names=("dp_shard",)))


def test_dtensors_work_on_a_rebuilt_grid():
    def rank():
        for _ in range(2):
            groups, extras = build_process_group_collection(share_communicators=True)
            tensor = DTensor.from_local(torch.ones(1), to_device_mesh(groups, ["dp"]), [Shard(0)])
            assert (tensor * 2).full_tensor().tolist() == [2, 2]
            destroy_process_group_collection(groups, extras)

    run_on_ranks(rank, 2, timeout=120)


def test_a_mesh_needs_names_and_this_rank():
    with fake_world(3, 4):
        with pytest.raises(GridError, match="no mesh_dim_names"):
            from_device_mesh(init_device_mesh("cpu", (4,)))
        with pytest.raises(GridError, match="Rank 3 is not in the mesh"):
            from_device_mesh(DeviceMesh("cpu", [0, 1], mesh_dim_names=("dp",)))
