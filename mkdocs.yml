# The manual as a site: `make docs`. Its home page and its menu come from the README.
site_name: moe-integrations
site_dir: build/site
use_directory_urls: false # So that it opens from the disk.
strict: true
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
hooks: [docs/site_hooks.py]
exclude_docs: "*.py*"
theme: { name: readthedocs, highlightjs: false }
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends]
          options:
            extensions: [docs/site_hooks.py]
            docstring_style: null
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_signature_annotations: true
            show_root_heading: true
            show_root_members_full_path: false
            show_source: false
