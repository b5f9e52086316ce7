site_name: pgcollection
site_description: Megatron process groups as values

theme:
  name: material
  font: false

nav:
  - Start: index.md
  - Grids:
      - Running a script: run.md
      - Seeing and checking a grid: command.md
      - Planning: planning.md
      - Building: building.md
      - Several grids in one job: bridge.md
      - Checks: checks.md
  - Your own code:
      - Writing a library: libraries.md
      - Testing without a cluster: testing.md
      - The guard and the pytest plugin: guard.md
      - Migrating: migrating.md
  - Hangs:
      - From a log: hangs.md
      - Recording: recording.md
      - Before launch: preflight.md
  - Weights:
      - Syncing: weights.md
      - Export and import: export.md
      - Model families: families.md
  - Reference:
      - API: api.md
      - Performance: performance.md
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
            filters: ["!^_"]
            members_order: alphabetical
            separate_signature: true
            show_root_heading: true
            show_source: false

# `make docs` is strict, so each of these fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
