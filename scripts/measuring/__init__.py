"""How the benchmarks time programs and show the results."""
