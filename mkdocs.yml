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
  - Start:
      - heads.md
      - spaces.md
      - fit.md
      - deploy.md
      - training.md
  - Recipes:
      - features.md
      - candidates.md
      - units.md
      - dependent.md
      - modes.md
      - logs.md
      - own_loop.md
      - own_distribution.md
      - extending.md
  - The trainer:
      - environments.md
      - networks.md
      - imitation.md
      - games.md
      - unity.md
      - workers.md
  - Moving here:
      - peers.md
      - mlagents.md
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
      - formats.md
      - numerics.md
      - performance.md
      - architecture.md
