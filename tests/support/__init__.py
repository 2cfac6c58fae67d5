"""What the tests share: small worlds to play in, a model server that misbehaves on request, and tools."""
