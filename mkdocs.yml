site_name: fatso_pm
theme: readthedocs
strict: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - index.md
  - regression.md
  - reporting.md
  - selection.md
  - formulas.md
  - terms.md
  - constraints.md
  - rule-evidence.md
  - choosing.md
  - families.md
  - any-likelihood.md
  - own-models.md
  - pooling.md
  - other-tools.md
  - marketing.md
  - mathematics.md
  - evidence.md
  - benchmarks.md
  - limits.md
  - api.md
  - development.md
