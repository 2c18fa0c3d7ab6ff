"""The engines for GPUs. All but the CUDA calls themselves also run on a CPU."""
