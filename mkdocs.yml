site_name: jax_attn
site_dir: build/site
# So that the site also works from its folder, with no server.
use_directory_urls: false
theme: readthedocs
hooks: [tools/docs_site.py]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__call__$"]
            heading_level: 1
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

# tools/docs_site.py adds the reference.
nav:
  - index.md
  - installation.md
  - tutorial.md
  - Guides:
      - operations.md
      - blocks.md
      - halves.md
      - layers.md
      - decoding.md
      - recipes.md
      - models.md
      - pytorch.md
      - masked.md
      - transformations.md
      - devices.md
      - cuda.md
      - performance.md
  - Internals:
      - contributing.md
      - architecture.md
      - cuda-kernels.md
      - verification.md
  - CHANGELOG.md
