site_name: jaxprobe
site_description: Look inside vision-language models.
use_directory_urls: false
exclude_docs: scripts/
hooks:
  - docs/scripts/outside_pages.py

theme:
  name: material
  font: false # the site asks no other host for anything
  features: [navigation.footer, navigation.sections, content.code.copy, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Learn: [tutorial.md, concepts.md]
  - Use: [interventions.md, decoding.md, sweeps.md, figures.md, vision.md, recipes.md, representations.md, datasets.md, evaluation.md, models.md, devices.md]
  - Studies: [sketch.md, relations.md, overlays.md, experiments.md]
  - Look up: [reference.md, weights.md, benchmarks.md, development.md]
