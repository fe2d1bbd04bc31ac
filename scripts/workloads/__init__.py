"""The programs that the benchmarks run."""
