"""Tests of the server's HTTP, REST and gRPC protocols."""
