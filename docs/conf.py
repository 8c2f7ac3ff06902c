project = "imbtrain"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "imbtrain"
myst_heading_anchors = 4
autodoc_mock_imports = ["accelerate", "transformers"]  # optional
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
# scikit-learn adds those methods, with links that only its own manual can resolve.
autodoc_default_options = {
    "members": True,
    "exclude-members": "set_fit_request, set_score_request",
}
napoleon_use_ivar = True
napoleon_custom_sections = ["Reference"]
