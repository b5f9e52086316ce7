"""Copy a Megatron model's weights to another grid, a transformers model or an inference engine.

Names load on first use, so that the layouts and the plan can be imported without torch.
"""

from typing import TYPE_CHECKING

from pgcollection.lazy import on_first_use

if TYPE_CHECKING:
    from pgcollection.sync.checkpoint.export import ExportedWeights as ExportedWeights
    from pgcollection.sync.checkpoint.export import export_weights as export_weights
    from pgcollection.sync.checkpoint.importer import import_weights as import_weights
    from pgcollection.sync.errors import LayoutError as LayoutError
    from pgcollection.sync.errors import SyncError as SyncError
    from pgcollection.sync.family import Family as Family
    from pgcollection.sync.report import SyncReport as SyncReport
    from pgcollection.sync.weight_sync import WeightSync as WeightSync
else:
    __getattr__, __dir__, __all__ = on_first_use(__name__)
