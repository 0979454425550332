site_name: pytest-delegation
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  # The site then needs no script from another host.
  highlightjs: false
nav:
  - index.md
  - install.md
  - tutorial.md
  - Guides:
      - guides/mending.md
      - guides/export-script.md
      - guides/large-models.md
      - guides/recipe.md
      - guides/own-script.md
      - guides/ship.md
      - guides/state.md
      - guides/accuracy.md
      - guides/accuracy-back.md
      - guides/memory.md
      - guides/baseline.md
      - guides/reports.md
      - guides/ci.md
      - guides/without-pytest.md
      - guides/firmware.md
  - Reference:
      - reference/marker.md
      - reference/verdicts.md
      - reference/targets.md
      - reference/numerics.md
      - reference/commands.md
      - reference/device.md
      - reference/formats.md
      - reference/cache.md
      - reference/measurements.md
