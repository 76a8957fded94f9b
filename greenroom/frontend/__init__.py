"""What HTTP and `LLM` share: text in, text out, routing and failover."""
