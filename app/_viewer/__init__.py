"""`rollmill view`: a small server on loopback, and the one page that it serves."""
