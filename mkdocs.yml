site_name: tff_clientdp
site_description: Federated learning with client-level differential privacy
use_directory_urls: false

theme:
  name: mkdocs
  color_mode: auto
  user_color_mode_toggle: true
  # The theme would fetch its highlighter from the network.
  highlightjs: false

hooks:
  - docs/mkdocs_hooks.py

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials: tutorials/index.md
  - How to:
      - how-to/install.md
      - how-to/compare.md
      - how-to/tables.md
      - how-to/put-to-work.md
      - how-to/again.md
      - how-to/sites.md
      - how-to/tff.md
      - how-to/data.md
      - how-to/photos.md
      - how-to/language-models.md
      - how-to/own-model.md
      - how-to/pytorch.md
      - how-to/clipping-rule.md
      - how-to/budget.md
      - how-to/mechanisms.md
      - how-to/tuning.md
      - how-to/resume.md
      - how-to/audit.md
      - how-to/cluster.md
  - Explanation:
      - explanation/privacy.md
      - explanation/everyone.md
      - explanation/clipping.md
      - explanation/recipes.md
      - explanation/mechanisms.md
      - explanation/sites.md
      - explanation/engines.md
      - explanation/results.md
      - explanation/architecture.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/tables.md
      - reference/data.md
      - reference/outputs.md
      - reference/tff.md
      - reference/limits.md
      - CHANGELOG.md
      - BUILD_NOTES.md
