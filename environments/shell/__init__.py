"""The `cli` environment. The `safe_` modules are its read-only mode; `sandbox` and `supervisor` its full shell."""
