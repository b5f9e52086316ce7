"""Job logs, in memory that grows only with the number of ranks.

    bytes ──scan──▶ lines with a marker ──parse_lines──▶ Line ──@reads──▶ Log ──finish──▶ Evidence

Importing a module registers its readers. They record facts, and draw no conclusion.
"""

from pgcollection.diagnose.sources.logs import launchers, nccl, tracebacks  # noqa: F401
