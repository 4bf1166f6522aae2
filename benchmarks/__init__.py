"""Speed, memory and robustness measurements. docs/benchmarks.md holds their figures."""
