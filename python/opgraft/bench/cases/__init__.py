"""A module for each bundled op, with its workloads in `CASES`."""
