site_name: pgcollection
site_description: Megatron process groups as values

theme:
  name: material
  font: false

nav:
  - Start: index.md
  - Grids: grids.md
  - Checks: checks.md
  - Testing: testing.md
  - Migrating: migrating.md
  - Hangs:
      - Diagnosing: hangs.md
      - Before launch: preflight.md
  - Weights:
      - Syncing: weights.md
      - Checkpoints: export.md
      - Model families: families.md
  - Reference:
      - API: api.md
      - Figures: performance.md
      - What has run where: compatibility.md
      - Architecture: architecture.md

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/public_names.py]
            filters: ["!^_", "^__iter__$", "!^register$"]  # vLLM calls `register`, and no user.
            members_order: alphabetical
            separate_signature: true
            show_root_heading: true
            show_source: false

# `make docs` is strict, so each of these fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
