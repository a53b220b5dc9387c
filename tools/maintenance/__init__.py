"""The maintainers' scripts, which make the docs' tables and figures. Run them with `python -m`."""
