"""Step times on modelled GPUs. Run it with `make modelled`; benchmarks/README.md has the method."""
