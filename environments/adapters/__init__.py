"""Environments that were written for other tools. Each imports its package only when it is used."""
