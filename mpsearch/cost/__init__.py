"""The cost model estimates how long an assignment takes on a card."""
