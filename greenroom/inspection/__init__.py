"""What is found out about a model and a machine before any rank starts."""
