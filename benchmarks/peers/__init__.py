"""The parts of benchmarks/compare.py. What is in systems/ runs in processes of its own."""
