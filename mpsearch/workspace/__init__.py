"""The output folder, the study's storage, and the publishing of results."""
