"""Each command has a module here. They are also the Python API."""
