"""The output folder, the manifest and the study. Nothing here calls the search."""
