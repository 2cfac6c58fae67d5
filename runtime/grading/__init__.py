"""Graders: how one is called, and the built-in ones. One that cannot grade raises, and the episode is ungraded."""
