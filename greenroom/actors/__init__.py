"""The processes, and what starts, connects and watches them."""
