"""Matrix factorization of ratings or implicit feedback, with and without trust links."""
