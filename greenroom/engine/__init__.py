"""One rank's scheduler and block pools: integers only, no I/O."""
