"""Turns a plan into tensors, a forward pass and tokens."""
