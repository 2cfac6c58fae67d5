"""The environment contract, the built-in environments, and the means to load and call a user's code.

This is the lowest layer, so it also holds what every layer needs: errors, logs and the care of secrets.
"""
