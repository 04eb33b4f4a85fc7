"""One model over several processes. Rank 0 does all that a single process does; the others only compute and cache."""
