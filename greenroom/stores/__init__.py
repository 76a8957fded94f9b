"""Places for KV blocks outside a worker."""
