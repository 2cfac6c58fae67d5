"""A run, without Ray: the config, plan, episode loop, worker, scheduler and (in `dataset`) the output."""
