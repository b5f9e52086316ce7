"""Name the cause of a collective hang.

    job logs ──────────────────┐
    Flight Recorder dumps ─────┼──sources──▶ Evidence ──analysis──▶ HangReport
    recording ─▶ traces ───────┘
    preflight ─▶ traces

Only the recorder and the preflight import torch, so a hung job can be examined on any machine.
"""

from typing import TYPE_CHECKING

from pgcollection.lazy import on_first_use

if TYPE_CHECKING:
    from pgcollection.diagnose.recording.hooks import record as record
else:
    __getattr__, __dir__, __all__ = on_first_use(__name__)
