- id: pgcollection-check
  name: no new reads of Megatron's global grid
  description: Fails on a use of Megatron's global grid that the allowlist does not cover.
  entry: pgcollection-migrate check --force-exclude
  language: python
  # pre-commit appends these to `pip install .`. The command needs neither torch nor Megatron.
  additional_dependencies: [--no-deps, pathspec>=0.12, tabulate>=0.9, packaging>=22]
  types: [python]
  require_serial: true
