"""An embedded server for TensorFlow Serving's predict, status and metadata APIs, over REST and gRPC."""
