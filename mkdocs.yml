site_name: resumable
site_description: Resume PyTorch training bit for bit, or learn by name what differs.
strict: true
use_directory_urls: false
exclude_docs: /hooks.py
hooks: [docs/hooks.py]
watch: [resumable]
extra_css: [site.css]

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  palette: {primary: blue grey, accent: deep orange}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+' # So that `step` finds `run.step()`.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: false
            show_source: false

not_in_nav: /repository/
nav:
  - Home: index.md
  - Getting started: getting-started.md
  - Recipes:
      - A language model on a stream: recipes/stream.md
      - LoRA: recipes/lora.md
      - Reinforcement learning: recipes/rl.md
      - A notebook or Colab: recipes/notebook.md
      - Lightning: recipes/lightning.md
      - Hugging Face Trainer: recipes/trainer.md
      - TRL and GRPO: recipes/trl.md
      - accelerate: recipes/accelerate.md
      - DDP and FSDP2: recipes/distributed.md
      - SLURM and torchrun: recipes/slurm.md
      - submitit: recipes/submitit.md
      - S3: recipes/s3.md
      - Recovering from divergence: recipes/divergence.md
      - Averaging and exporting: recipes/averaging.md
      - TensorBoard and other loggers: recipes/loggers.md
      - Testing somebody else's resume: recipes/proving.md
  - Topics:
      - Wrapping a script's loops: loop.md
      - What is saved: api.md
      - Runs: runs.md
      - Data: data.md
      - Changed code: changes.md
      - Moving from torch.save: migration.md
      - Checking a resume: checking.md
      - Parts of a checkpoint: parts.md
      - Background saves: background.md
      - Storage: storage.md
      - Several processes: distributed.md
  - Look up:
      - Troubleshooting: troubleshooting.md
      - Reference: reference.md
      - Command line: command-line.md
      - Limits: limits.md
      - File format: format.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Changelog: repository/CHANGELOG.md
