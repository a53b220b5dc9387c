"""Records and what is computed from them: metrics, selection and the results frame. Nothing here imports torch."""
