"""Finding where FP16 fails, and what each node costs in error."""
