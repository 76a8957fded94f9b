"""Weights of 8 or 4 bits: read from quantized checkpoints, or rounded from 16-bit ones while they load."""
