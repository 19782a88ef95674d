"""Finds by emulation which nodes are at fault, and the cheapest way to mend them."""
