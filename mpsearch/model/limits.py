"""Sizes past which mpsearch refuses at once, instead of running out of time or memory later."""

MAX_NODES = 200_000
MAX_NESTING = 24
"""Protobuf itself stops at about 32 levels of subgraphs."""
TOO_DEEP = f"it nests subgraphs and functions over {MAX_NESTING} deep, which is the limit"
