site_name: tf_policy_dists
site_description: Keras 3 output layers for reinforcement-learning policies
site_dir: build/site
use_directory_urls: false # So that the site also opens from a folder, without a server.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [tf_policy_dists, examples]

theme:
  name: material
  font: false # The theme's fonts would come from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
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
          paths: [.]
          options:
            extensions: [docs/hooks.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false # Docstrings describe `low, high` in one entry.
            docstring_section_style: list
            filters: ["!^_", "!^(compute_mask|build_from_config)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_labels: false
            # Base classes and sources would show names that aren't public.
            show_bases: false
            show_source: false

nav:
  - index.md
  - Tutorials:
      - tutorial_model.md
      - tutorial_serving.md
      - tutorial_service.md
      - tutorial_trainer.md
  - Your own model:
      - heads.md
      - spaces.md
      - policy_model.md
      - features.md
      - candidates.md
      - units.md
      - modes.md
      - dependent.md
      - exploration.md
      - tfp.md
      - own_distribution.md
      - deploy.md
      - logs.md
  - The trainer:
      - training.md
      - environments.md
      - networks.md
      - imitation.md
      - reward_signals.md
      - curricula.md
      - games.md
      - self_play.md
      - poca.md
      - unity.md
      - extending.md
  - Moving here:
      - mlagents.md
      - migrating.md
  - Reference:
      - API:
          - api/heads.md
          - api/distributions.md
          - api/model.md
          - api/losses.md
          - api/serving.md
          - api/training.md
          - api/mlagents.md
      - commands.md
      - settings.md
      - algorithms.md
      - formats.md
      - numerics.md
      - performance.md
      - architecture.md
