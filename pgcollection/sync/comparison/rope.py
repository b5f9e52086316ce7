"""Rotary embeddings in a config: its two spellings, and one form for each kind of scaling."""

import math
from collections.abc import Mapping

from pgcollection.sync.comparison.table import Settings

#: Settings of their own that a config keeps among those of the scaling.
WITH_SCALING = ("mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor", *WITH_SCALING)


def flattened(fields: Mapping[str, object]) -> Settings:
    """transformers 5's ``rope_parameters`` as the separate keys of 4, which both releases read."""
    flat: Settings = dict(fields)
    parameters = flat.pop("rope_parameters", None) or {}
    if "full_attention" in parameters:
        if local_base := (parameters.get("sliding_attention") or {}).get("rope_theta"):
            flat["rope_local_base_freq"] = local_base
        parameters = parameters["full_attention"] or {}
    if scaling := dict(parameters) | dict(flat.get("rope_scaling") or {}):
        flat |= {key: scaling[key] for key in _BESIDE_SCALING if key in scaling}
        scaling.pop("rope_theta", None)
        scaling.pop("partial_rotary_factor", None)
        flat["rope_scaling"] = scaling
    return flat


def with_parameters(fields: Settings) -> Settings:
    """The reverse of `flattened`."""
    fields = dict(fields)
    parameters = {"rope_type": "default", **(fields.pop("rope_scaling", None) or {})}
    if "rope_theta" in fields:
        parameters["rope_theta"] = fields.pop("rope_theta")
    if "partial_rotary_factor" in fields:
        parameters["partial_rotary_factor"] = fields["partial_rotary_factor"]
    if local_base := fields.pop("rope_local_base_freq", None):
        local = {"rope_type": "default", "rope_theta": local_base}
        parameters = {"full_attention": parameters, "sliding_attention": local}
    return fields | {"rope_parameters": parameters}


def plain_scaling(scaling: Settings | None, longest: int | None = None) -> Settings | None:
    """Two scalings that compute the same are equal in this form. None is no scaling."""
    scaling = scaling or {}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind in ("default", "mrope") or (kind != "dynamic" and scaling.get("factor") == 1):
        return None
    plain: Settings = {"rope_type": kind, "factor": scaling.get("factor")}
    if kind in ("llama3", "yarn"):
        original = "original_max_position_embeddings"
        plain[original] = scaling.get(original, longest)
    if kind == "llama3":
        plain |= {key: scaling.get(key) for key in ("low_freq_factor", "high_freq_factor")}
    if kind == "yarn":
        factor = plain["factor"] = plain["factor"] or longest / plain[original]
        mscales = scaling.get("mscale"), scaling.get("mscale_all_dim")
        numerator, denominator = mscales if all(mscales) else (1, 0)
        plain["attention_factor"] = scaling.get("attention_factor") or (
            yarn_mscale(factor, numerator) / yarn_mscale(factor, denominator)
        )
        plain["beta_fast"] = scaling.get("beta_fast") or 32
        plain["beta_slow"] = scaling.get("beta_slow") or 1
        plain["truncate"] = scaling.get("truncate", True)
    return plain


def yarn_mscale(factor: float, mscale: float | None) -> float:
    return 1 + 0.1 * (mscale or 0) * math.log(max(factor, 1))
