"""Dataset format 1: its schema and encodings, the sink that writes it, and its readers."""
