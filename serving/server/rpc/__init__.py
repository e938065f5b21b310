"""The gRPC API: its services and tensor codec."""
