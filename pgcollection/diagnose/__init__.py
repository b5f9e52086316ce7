"""Name the cause of a collective hang.

    logs, stacks, dumps, traces ──sources──▶ Evidence ──analysis──▶ HangReport

`live` saves stacks, and `recording` and `preflight` write traces. Only those two import torch, so a
hung job can be examined on any machine.
"""

from typing import TYPE_CHECKING

from pgcollection.lazy import on_first_use

if TYPE_CHECKING:
    from pgcollection.diagnose.recording.hooks import record as record
else:
    __getattr__, __dir__, __all__ = on_first_use(__name__)
