"""The space, the proposals, the trial loop and the stored study."""
