import pytest

from pgcollection import GridError
from pgcollection.grid.arguments import complete
from pgcollection.grid.options import options_of, timeout_of
from pgcollection.grid.shape import shape_of

pytestmark = pytest.mark.any_release

CLEAN = "# Réglages\ntp:\n  max_ctas: 8\n  net_name: IB\n"


def options(**arguments):
    values = complete(arguments)
    return options_of(values, shape_of(4, values), share=False)


def read(tmp_path, content, **arguments):
    path = tmp_path / "nccl.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return options(nccl_communicator_config_path=path, **arguments).nccl


@pytest.mark.parametrize(
    "content",
    [CLEAN, CLEAN.encode("utf-8-sig"), CLEAN.encode("utf-16"), CLEAN.replace("\n", "\r\n")],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == {"tp": (("max_ctas", 8), ("net_name", "IB"))}


def test_high_priority_reaches_only_its_group_through_a_yaml_alias(tmp_path):
    assert read(tmp_path, "tp: &a {max_ctas: 2}\npp: *a", high_priority_stream_groups=["pp"]) == {
        "tp": (("max_ctas", 2),),
        "pp": (("is_high_priority_stream", True), ("max_ctas", 2)),
    }


def test_what_stock_ignores_gets_one_warning_that_names_it(tmp_path):
    content = "tp_exp: {max_ctas: many}\nexpt_dp: {max_ctas: 2}\ntp: {max_cta: 2, min_ctas: 2}"
    with pytest.warns(UserWarning) as caught:
        settings = read(tmp_path, content, high_priority_stream_groups=["tensor"])
    assert settings == {"tp": (("min_ctas", 2),)}
    (message,) = (str(warning.message) for warning in caught)
    for part in ("'tp_exp'", "calls it 'ep_dp'", "Did you mean 'max_ctas'", "group 'tensor'"):
        assert part in message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tp: {max_ctas: '2'}", "group 'tp': max_ctas must be an integer"),
        ("tp: {min_ctas: true}", "min_ctas must be an integer"),
        ("tp: {min_ctas: 4, max_ctas: 2}", "min_ctas 4 exceeds max_ctas 2"),
        ("tp: {is_high_priority_stream: 1}", "must be true or false"),
        ("tp: {net_name: roce}", "must be IB or socket"),
        ("tp: 4", "group 'tp' must be a map"),
        ("- tp", "must be a map of group names"),
        ("tp:\n\tmax_ctas: 2", r"(?s)cannot be read as YAML.*line 2"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 70000, "limit of 64 KiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(GridError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nccl_communicator_config_path": "absent.yaml"}, "absent.yaml.*No such file"),
        ({"high_priority_stream_groups": "tp"}, "must be a list of group names"),
        ({"pipeline_model_parallel_comm_backend": "mpi"}, "None, 'nccl' or 'ucc'"),
        ({"sharp_enabled_group": "dp"}, "needs use_sharp=True"),
        ({"use_sharp": True, "sharp_enabled_group": "tp"}, "'dp' or 'dp_replica'"),
        ({"use_sharp": True, "sharp_enabled_group": "dp_replica"}, "there is one instance"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(GridError, match=message):
        options(**arguments)


@pytest.mark.parametrize("minutes", [0, -1, True, "5", None, float("inf")])
def test_bad_timeouts_are_refused(minutes):
    with pytest.raises(GridError, match="positive number of minutes"):
        timeout_of(minutes)
