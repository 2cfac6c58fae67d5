"""`tokens`: the ids that the server saw and sampled, as training sequences."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from rollmill.environments.outcomes import Flag
from rollmill.policies.sequences import was_delivered
from rollmill.runtime.exports.format import ORIGIN_COLUMNS, UNSAFE, Format, LeftOut, origin
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.rollouts import Rollout


class Tokens(Format):
    """One row for each of an episode's token sequences."""

    schema = pa.schema(
        [
            ("prompt_ids", pa.list_(pa.int32())),
            ("completion_ids", pa.list_(pa.int32())),
            ("loss_mask", pa.list_(pa.int32())),
            ("logprobs", pa.list_(pa.float64())),
            ("advantage", pa.float64()),
            ("reward", pa.float64()),
            ("policy_version", pa.int64()),
            *ORIGIN_COLUMNS,
            ("sample", pa.int32()),
            ("part", pa.int32()),
            ("token_versions", pa.list_(pa.int64())),
            ("token_steps", pa.list_(pa.int32())),
            ("step_rewards", pa.list_(pa.float64())),
        ]
    )
    barred = (*UNSAFE, Flag.TOKEN_GAP, Flag.BAD_LOGPROB)
    allowable = (Flag.CUT_GENERATION, Flag.FALLBACK_ACTION)
    wants_advantages = True
    takes_several_runs = True
    gains_columns = True

    def rows_of(self, episode: Rollout, advantage: float | None, is_best: bool) -> Iterator[dict[str, Any]]:
        sequences = episode.sequences()
        if not sequences:
            raise LeftOut(Reason.NO_TOKEN_IDS)
        self.count_joins(sum(map(was_delivered, episode.calls)), len(sequences))
        for sequence in sequences:
            row = sequence | origin(episode) | {"advantage": advantage, "sample": episode.sample}
            yield {name: row[name] for name in Tokens.schema.names}
