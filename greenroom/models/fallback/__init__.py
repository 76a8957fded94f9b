"""Decoders that have no file of ours: transformers' own code, on our kernels and cache."""
