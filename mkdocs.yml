site_name: dsbo_jax
site_description: Decentralized stochastic bilevel optimization in JAX
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Getting started:
      - problems.md
      - data.md
      - networks.md
      - choosing.md
      - running.md
      - method.md
      - coming-from.md
  - Problems and models:
      - nonsmooth.md
      - neural.md
      - models.md
  - Solvers:
      - self-tuning.md
      - solvers.md
      - parts.md
      - tuning.md
  - Long and large runs:
      - training-loops.md
      - checkpoints.md
      - scaling.md
  - Command line:
      - command.md
      - data-files.md
  - Results:
      - paper.md
      - applications.md
      - mixture.md
      - performance.md
  - Reference:
      - api.md
      - architecture.md
