"""`make gpu-report`: the tests, the paper recipes and the speed benchmarks on a GPU, as one page."""
