site_name: Ogive
site_description: Reinforcement-learning agents that learn the whole distribution of their return
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__
  !/examples/*
hooks: [docs/generate.py]
watch: [src, examples]

theme:
  name: material
  font: false
  palette: {primary: blue grey}
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warnings: false}

nav:
  - Start here:
      - index.md
      - Tutorial: tutorial.md
      - Risk tutorial: risk-tutorial.md
      - choosing.md
      - from-sb3.md
  - Train an agent:
      - Your own environment: environments.md
      - Fast simulators: fast-simulators.md
      - baseline.md
      - memory.md
      - logs.md
      - tables.md
      - off-policy-evaluation.md
      - runs.md
      - tuning.md
      - Saving and resuming: checkpoints.md
      - Parallel actors: scaling.md
  - Use the distribution:
      - Reading it: distributions.md
      - Checking it: calibration.md
      - forecasts.md
      - Risk-averse agents: risk.md
      - Tail problems: tail-results.md
  - Compare and share:
      - comparing.md
      - sweeps.md
      - reports.md
      - video.md
      - export.md
  - Algorithms:
      - Policy gradients: policy-gradient.md
      - Q-learning: q-learning.md
      - Actor-critic: actor-critic.md
      - Soft actor-critic: soft-actor-critic.md
      - Prioritized replay: priorities.md
      - exploration.md
  - Benchmarks:
      - Scores: results.md
      - operations.md
      - Speed and GPUs: performance.md
  - Reference:
      - Overview: usage.md
      - api.md
      - settings.md
      - commands.md
      - metrics.md
      - Built-in tasks: tasks.md
      - architecture.md
