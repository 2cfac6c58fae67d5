"""What the user asked of an export."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill.runtime.analysis.scores import PassRule


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """As `rollmill export` names them."""

    where: str | None
    best: int | None
    test_share: float | None
    include: Sequence[str]
    policy: Mapping[str, Any]
    """From `--set`: how scripted episodes are rendered as chats."""
    pass_rule: PassRule
    as_tensors: bool
