"""Checks the GPU back end and measures it, with no network. It needs 80 GB of GPU memory and 25 GB of disk."""
