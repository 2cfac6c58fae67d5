"""Each workload plays one round: rollmill with its defaults, and the others just before and after it."""
