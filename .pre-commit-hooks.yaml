- id: pgcollection-check
  name: no new reads of Megatron's global grid
  description: Fails on a read of parallel_state that the allowlist does not cover.
  entry: pgcollection-migrate check --force-exclude
  language: python
  types: [python]
  require_serial: true
