"""Writing tables as markdown, CSV, LaTeX, a page or a W&B run, and drawing plots."""
