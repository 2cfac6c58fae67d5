"""The `cli` environment.

Its safe mode uses no shell: `safe_line` parses a command line, `safe_commands` checks each command, and `pipelines`
runs them. Its full shell runs in `rollmill.environments.sandbox`.
"""
