"""Copy a Megatron model's weights to another grid, a transformers model or an inference engine.

Names load on first use, so that the layouts and the plan can be imported without torch.
"""

from typing import TYPE_CHECKING

from pgcollection.lazy import on_first_use

__all__ = [
    "ExportedWeights",
    "Family",
    "LayoutError",
    "SyncError",
    "SyncReport",
    "WeightSync",
    "export_weights",
    "import_weights",
]

if TYPE_CHECKING:
    from pgcollection.sync.checkpoint.export import ExportedWeights, export_weights
    from pgcollection.sync.checkpoint.importer import import_weights
    from pgcollection.sync.errors import LayoutError, SyncError
    from pgcollection.sync.family import Family
    from pgcollection.sync.report import SyncReport
    from pgcollection.sync.weight_sync import WeightSync
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "LayoutError": "sync.errors",
            "SyncError": "sync.errors",
            "ExportedWeights": "sync.checkpoint.export",
            "export_weights": "sync.checkpoint.export",
            "Family": "sync.family",
            "import_weights": "sync.checkpoint.importer",
            "SyncReport": "sync.report",
            "WeightSync": "sync.weight_sync",
        },
    )
