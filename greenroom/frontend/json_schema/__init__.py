"""Turns users' JSON schemas into ones that llguidance enforces rightly. This runs only in the vetting process."""
