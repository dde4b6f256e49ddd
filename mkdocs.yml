site_name: undertow
site_description: Differentiable kernels, written as plain Python loops
site_dir: build/site
strict: true
theme: readthedocs

nav:
  - index.md
  - tutorial.md
  - gallery.md
  - Guide:
      - language.md
      - numpy.md
      - math.md
      - arrays.md
      - differentiation.md
      - jit.md
      - batching.md
      - operators.md
      - geometry.md
      - frameworks.md
      - platforms.md
      - gpu.md
      - scale.md
      - performance.md
      - porting.md
  - reference.md
  - Developing:
      - architecture.md
      - stages.md
      - glossary.md
      - testing.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
