"""A worker's policies: the run's, those of evaluations, and replaced ones that episodes in flight still use."""

from collections.abc import Iterable, Iterator
from typing import Any

from rollmill.core.loading.spec import ComponentSpec
from rollmill.core.redaction import mask_settings
from rollmill.policies.contract import Policy
from rollmill.policies.models.budget import RateLimiter, Usage
from rollmill.policies.registry import make_policy
from rollmill.runtime.messages import Job
from rollmill.runtime.run_spec import RunSpec


class OpenPolicies:
    """Building or replacing one loads the user's code, and raises what that raises."""

    def __init__(self, run_spec: RunSpec, rate_limiter: RateLimiter | None) -> None:
        self._rate_limiter = rate_limiter
        self._open: list[Policy] = []
        self._usage = Usage()
        self.current = self._open_policy(run_spec.policy, run_spec.policy_inline)
        """For the episodes that start from now on."""
        self.opponent = self._open_policy(run_spec.opponent, None) if run_spec.opponent else None
        self._others: dict[str, Policy] = {}

    def __iter__(self) -> Iterator[Policy]:
        return iter(self._open)

    def _open_policy(self, spec: ComponentSpec, inline: bool | None) -> Policy:
        mask_settings(dict(spec.arguments))
        policy = make_policy(spec, inline)
        self._open.append(policy)
        policy.join_run(self._rate_limiter)
        return policy

    def for_job(self, job: Job) -> Policy:
        """A job whose own policy is gone belongs to an evaluation that was cancelled."""
        return self._others.get(job.policy, self.current) if job.policy else self.current

    def replace(self, spec: ComponentSpec | None, inline: bool | None, weights: Iterable[Any], version: int) -> None:
        """Without a spec, the policy stays. `weights` is empty, or has one item."""
        if spec:
            self.current = self._open_policy(spec, inline)
        for latest in weights:
            self.current.set_weights(latest)
        for policy in (self.current, *self._others.values()):
            policy.version = version

    def set_other(self, name: str, spec: ComponentSpec | None, inline: bool | None) -> None:
        """Add a policy for the jobs that name it, or without a spec remove it."""
        if spec is None:
            self._others.pop(name, None)
        else:
            self._others[name] = self._open_policy(spec, inline)
            self._others[name].version = self.current.version

    def outdated(self) -> list[Policy]:
        """Those that must be updated before any episode starts."""
        return [policy for policy in self._wanted() if policy.needs_update]

    def take_unused(self, playing: Iterable[Policy]) -> list[Policy]:
        """The caller closes them."""
        in_use = {*self._wanted(), *playing}
        unused = [policy for policy in self._open if policy not in in_use]
        self._open = [policy for policy in self._open if policy in in_use]
        self._collect_usage(unused)
        return unused

    def take_usage(self) -> Usage:
        """Since it was last taken, with that of the policies that have been closed meanwhile."""
        self._collect_usage(self._open)
        usage = self._usage
        self._usage = Usage()
        return usage

    def _collect_usage(self, policies: list[Policy]) -> None:
        for policy in policies:
            if usage := policy.take_usage():
                self._usage.add(usage)

    def _wanted(self) -> list[Policy]:
        return [self.current, *self._others.values(), *filter(None, [self.opponent])]
