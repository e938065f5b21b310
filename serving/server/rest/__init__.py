"""The REST API: its HTTP server, routes and JSON codec."""
