"""`check` for a user's own tests."""

from rollmill.environments.background import run_blocking
from rollmill.environments.errors import ConfigError
from rollmill.runtime import checking
from rollmill.runtime.config_file import ConfigSource, load_config


def check(config: ConfigSource, *, episodes: int = 3) -> checking.CheckReport:
    """Try a config on a few episodes in this process, without Ray. Nothing is written. Bad input raises ConfigError."""
    loaded = load_config(config, needs_output=False)
    if episodes < 1:
        raise ConfigError(f"episodes must be at least 1, not {episodes}")
    return run_blocking(lambda _: checking.check(loaded, episodes))
