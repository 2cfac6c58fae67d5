"""The `cli` environment. `safe_line` and `safe_commands` are its read-only mode, and `sandbox` its full shell."""
