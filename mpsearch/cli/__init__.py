"""Arguments in, text out: the only package that prints."""
