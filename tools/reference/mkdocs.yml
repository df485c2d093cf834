# The Python reference. python_reference.py adds the pages and the paths.
site_name: mori for Python
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
plugins:
  mkdocstrings:
    handlers:
      python:
        options:
          # The source is read and not imported, so the extension need not be built.
          allow_inspection: false
          # One entry of "Args:" can describe several parameters.
          docstring_options: {warn_unknown_params: false, warn_missing_types: false}
          filters: ["!^_", "^__(init|call|enter|exit|getitem|iter|len)__$"]
          heading_level: 1
          inherited_members: true
          members_order: source
          merge_init_into_class: true
          separate_signature: true
          show_bases: true
          show_if_no_docstring: true
          show_root_heading: true
          show_signature_annotations: true
          show_source: false
