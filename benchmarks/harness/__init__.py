"""What the workloads share: measuring a process tree, the mock model, the peers' environments, and the report."""
