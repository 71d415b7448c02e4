site_name: torchortho
site_description: Differentiable matrix penalties for PyTorch
site_dir: build/site
use_directory_urls: false # so that the site opens from disk too
hooks: [docs/site/hooks.py] # which makes every path below relative to the repository's root
watch: [README.md, notebooks, torchortho]
extra_css: [docs/site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /examples/
  /LICENSE
  /CITATION.cff

theme:
  name: material
  font: false # the pages fetch nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docs/site/doctests.py, griffe_inherited_docstrings]
            filters: ["!^_", "^__call__$", "!^on_"] # on_* are the trainers' hooks
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            line_length: 90
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: README.md
  - Guide:
      - docs/choosing.md
      - Penalties:
          - docs/penalties.md
          - docs/operators.md
          - docs/extending.md
          - docs/gpu.md
      - Networks:
          - docs/training.md
          - docs/structure.md
          - docs/loops.md
          - docs/lora.md
          - docs/compression.md
          - docs/optimizers.md
          - docs/plots.md
      - Linear models and matrices:
          - docs/solvers.md
          - docs/estimators.md
          - docs/completion.md
      - Background:
          - docs/mathematics.md
          - docs/sdp.md
  - Notebooks:
      - notebooks/network.ipynb
      - notebooks/multitask.ipynb
      - notebooks/completion.ipynb
  - Reference:
      - docs/api.md
      - docs/reference/penalties.md
      - docs/reference/functional.md
      - docs/reference/constraints.md
      - docs/reference/couplings.md
      - docs/reference/training.md
      - docs/reference/compression.md
      - docs/reference/optim.md
      - docs/reference/solvers.md
      - docs/reference/losses.md
      - docs/reference/estimators.md
      - docs/reference/plot.md
  - Results:
      - docs/studies.md
      - Benchmarks:
          - docs/benchmarks/penalties.md
          - docs/benchmarks/gpu.md
          - docs/benchmarks/training.md
          - docs/benchmarks/structure.md
          - docs/benchmarks/lora.md
          - docs/benchmarks/compression.md
          - docs/benchmarks/narrow.md
          - docs/benchmarks/solvers.md
          - docs/benchmarks/estimators.md
          - docs/benchmarks/completion.md
      - docs/reproductions.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
