"""How the groups are made: backends, timeouts, SHARP and the NCCL settings of each."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from pgcollection.grid.arguments import integer, items, wrong
from pgcollection.grid.errors import GridError, suggest
from pgcollection.grid.shape import Shape
from pgcollection.grid.table import ROWS

#: NCCL settings of one group, as sorted (key, value) pairs.
Settings = tuple[tuple[str, bool | int | str], ...]

_MAX_FILE_BYTES = 64 * 1024
_CONFIG_NAMES = [row.config for row in ROWS]
_KEYS = ("cga_cluster_size", "is_high_priority_stream", "max_ctas", "min_ctas", "net_name")
_SHARP_FIELDS = {"dp": "dp_cp", "dp_replica": "inter_expt_dist_opt"}


@dataclasses.dataclass(frozen=True)
class Options:
    gloo: bool = True
    pipeline_backend: str | None = None
    sharp_field: str | None = None
    nccl: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    share: bool = False


def options_of(values: Mapping[str, Any], shape: Shape, share: bool) -> Options:
    """Validate the completed arguments that `shape_of` passes over, the timeout apart."""
    backend = values["pipeline_model_parallel_comm_backend"]
    if backend not in (None, "nccl", "ucc"):
        raise wrong("pipeline_model_parallel_comm_backend", "None, 'nccl' or 'ucc'", backend)
    gloo = values["create_gloo_process_groups"]
    return Options(gloo, backend, _sharp_field(values, shape), _nccl_settings(values), share)


def timeout_of(minutes: object) -> timedelta:
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes < 1e8:
        raise wrong("distributed_timeout_minutes", "a positive number of minutes", minutes)
    return timedelta(minutes=minutes)


def _sharp_field(values: Mapping[str, Any], shape: Shape) -> str | None:
    group = values["sharp_enabled_group"]
    if not values["use_sharp"]:
        if group is not None:
            raise GridError(f"sharp_enabled_group={group!r} needs use_sharp=True.")
        return None
    if group not in (None, *_SHARP_FIELDS):
        raise wrong("sharp_enabled_group", "'dp' or 'dp_replica'", group)
    if group == "dp_replica" and shape.expert_optimizer_instances == 1:
        raise GridError(
            "sharp_enabled_group='dp_replica' speeds up the group between optimizer instances, "
            "but there is one instance. Raise num_distributed_optimizer_instances, or use 'dp'."
        )
    return _SHARP_FIELDS[group or "dp"]


def _nccl_settings(values: Mapping[str, Any]) -> dict[str, Settings]:
    """Names that stock Megatron ignores get one warning: real files have them, and so do typos."""
    groups: dict[str, dict[str, Any]] = {}
    ignored: list[str] = []
    if (path := values["nccl_communicator_config_path"]) is not None:
        source = f"NCCL configuration {str(path)!r}"
        for name, settings in _read(source, path).items():
            if _is_group(source, name, ignored):
                groups[name] = _checked_settings(f"{source}, group {name!r}", settings, ignored)
    source = "high_priority_stream_groups"
    for name in items(source, values[source], "group names"):
        if _is_group(source, name, ignored):
            groups.setdefault(name, {})["is_high_priority_stream"] = True
    if ignored:
        headline = "These NCCL settings have no effect, as in stock Megatron:"
        warnings.warn("\n  ".join([headline, *ignored]), stacklevel=2)
    return {name: tuple(sorted(settings.items())) for name, settings in groups.items()}


def _read(source: str, path: str | os.PathLike[str]) -> dict[Any, Any]:
    import yaml  # Here, to keep `pgcollection plan` quick.

    try:
        with open(os.fspath(path), "rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than the limit of 64 KiB. Is it the right file?")
        document = yaml.safe_load(text)
    except RecursionError:
        raise GridError(f"{source} is nested too deeply: it should have two levels.") from None
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise GridError(f"{source} cannot be read as YAML: {error}") from None
    if not isinstance(document, dict | None):
        raise wrong(source, "a map of group names to settings", document)
    return document or {}


def _is_group(source: str, name: object, ignored: list[str]) -> bool:
    if name in _CONFIG_NAMES:
        return True
    renamed = [row.config for row in ROWS if row.field == name]
    hint = f"Megatron calls it {renamed[0]!r} here." if renamed else suggest(name, _CONFIG_NAMES)
    ignored.append(f"{source} names the unknown group {name!r}. {hint}")
    return False


def _checked_settings(place: str, settings: object, ignored: list[str]) -> dict[str, Any]:
    if not isinstance(settings, dict):
        raise wrong(place, "a map of settings such as max_ctas to values", settings)
    for key, value in settings.items():
        if key not in _KEYS:
            ignored.append(f"{place} has the unknown key {key!r}. {suggest(key, _KEYS)}")
        elif key.endswith(("_ctas", "_size")):
            integer(f"{place}: {key}", value, least=0 if key == "cga_cluster_size" else 1)
        elif key == "is_high_priority_stream" and not isinstance(value, bool):
            raise wrong(f"{place}: {key}", "true or false", value)
        elif key == "net_name" and str(value).lower() not in ("ib", "socket"):
            raise wrong(f"{place}: {key}", "IB or socket", value)
    least, most = settings.get("min_ctas", 1), settings.get("max_ctas")
    if most is not None and least > most:
        raise GridError(f"{place}: min_ctas {least} exceeds max_ctas {most}.")
    return {key: value for key, value in settings.items() if key in _KEYS}
