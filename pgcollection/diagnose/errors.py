"""Tell a rank's own exception from one that only says that it waited for another rank."""

import re

from pgcollection.diagnose.model import Symptom

MAX_MESSAGE_CHARACTERS = 300

_TIMED_OUT = re.compile(
    r"Timed out waiting|collective operation timeout|monitoredBarrier|Monitored Barrier"
    r"|DistStoreError|wait timeout|Socket Timeout|seconds waiting for clients|Operation timed out!"
    r"|NCCL operation timed out|Work timed out during"
)
_PEER_IS_GONE = re.compile(
    # Behind "[Errno 104]" it is a socket of the program's own, as to a data store.
    r"(?<!104\] )Connection (closed|reset) by (remote )?peer|timeout caused pair closure"
    r"|remote process exited|communicator was aborted|is setting up NCCL communicator"
    r"|gloo/transport|DistNetworkError|unhandled system error|Broken pipe"
    r"|NCCL operation failed|mismatch between collectives|CheckpointException ranks"
    r"|NCCL error in(?!.*NCCL version)"  # It is cut before the words that tell whose it is.
)
_WAS_STOPPED = re.compile(
    r"KeyboardInterrupt|SystemExit|GeneratorExit|SignalException|ChildFailedError"
    r"|ProcessExitedException|Rendezvous\w+Error|killed by signal: (Terminated|Aborted)"
)


def symptom_of(message: str) -> Symptom | None:
    """How the rank waited, if that is all that the exception tells."""
    if _TIMED_OUT.search(message):
        return Symptom.TIMEOUT
    return Symptom.ERROR if _PEER_IS_GONE.search(message) else None


def is_own_error(message: str) -> bool:
    return not symptom_of(message) and not _WAS_STOPPED.search(message)
