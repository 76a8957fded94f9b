"""The HTTP server, with one thin module per API dialect."""
