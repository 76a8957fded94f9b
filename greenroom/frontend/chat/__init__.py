"""Fits any legal history to a model's chat template. `frontend/template.py` puts these steps together."""
