"""How many reasoning-gym generators and one-player TextArena games complete an episode."""

import contextlib
import io
import math
import multiprocessing
from collections import defaultdict

import reasoning_gym
import textarena

import rollmill


def generators() -> None:
    names, tally = sorted(reasoning_gym.factory.DATASETS), defaultdict(list)
    with contextlib.closing(rollmill.make_environment("reasoning_gym")) as env:
        for name in names:
            task = {"dataset": name, "options": {"datasets": [{"name": "chain_sum"}]} if name == "composite" else {}}
            try:
                wrong = rollmill.rollout(env, lambda _: "I do not know.", seed=1, task=task)
                expected = wrong.infos[-1]["expected"]
                right = rollmill.rollout(env, lambda _, text=expected: f"<answer>{text}</answer>", seed=1, task=task)
            except Exception as error:
                tally[f"fail with {error}"].append(name)
                continue
            tally["complete" if math.isfinite(wrong.rewards[0]) else "are ungraded"].append(name)
            outcome = "give 1" if right.total_reward == 1 else "do not give 1"
            tally["have no reference answer" if expected is None else f"{outcome} for their reference answer"].append(
                name
            )
    report(f"{len(names)} reasoning-gym generators", tally)


def play(id: str) -> str:
    """The policy's moves are invalid, which ends most games within a few turns."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            game = rollmill.make_environment("textarena", id=id)
            episode = rollmill.rollout(game, lambda _: "[?]", max_steps=500, seed=1)
    except Exception as error:
        causes = {"player": "are for more players", "nltk": "need NLTK's data", "api": "need a hosted model"}
        return next((cause for word, cause in causes.items() if word in str(error).lower()), f"fail with {error!r:.90}")
    if episode.total_reward is None:
        return "end with no reward"
    return "complete" if episode.terminated else f"end by {episode.stop_reason}"


def games() -> None:
    """The shortest id of each game, in a process of its own, since a game can hang."""
    ids, tally = {}, defaultdict(list)
    for id, spec in sorted(textarena.envs.registration.ENV_REGISTRY.items(), key=lambda pair: len(pair[0])):
        ids.setdefault(spec.entry_point, id)
    for id in sorted(ids.values()):
        with multiprocessing.get_context("fork").Pool(1) as process:
            try:
                tally[process.apply_async(play, [id]).get(15)].append(id)
            except multiprocessing.TimeoutError:
                tally["take over 15 s"].append(id)
    report(f"{len(ids)} TextArena games", tally)


def report(what: str, tally: dict[str, list[str]]) -> None:
    print(f"Of {what}:")
    for outcome, names in tally.items():
        print(f"  {len(names)} {outcome}{': ' + ', '.join(names) if len(names) < 15 else ''}", flush=True)


if __name__ == "__main__":
    games()
    generators()
