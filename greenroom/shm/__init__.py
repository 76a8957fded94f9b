"""Shared memory that has no name to leak."""
