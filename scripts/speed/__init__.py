"""Speed benchmarks. Each compares two things in one run and prints their ratio."""
