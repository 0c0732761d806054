"""Tracing the CUDA driver through NVIDIA's profiling interface, CUPTI."""
