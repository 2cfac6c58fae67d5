"""The `textarena` environment: TextArena's games, alone or against an opponent."""

import copy
import difflib
import inspect
import math
import random
import traceback
from typing import Any

from rollmill.core.errors import ConfigError, RollmillError, explain
from rollmill.core.extras import require
from rollmill.environments.base import AsyncEnvironment
from rollmill.environments.blocking import BlockingForm
from rollmill.environments.defaults import set_defaults
from rollmill.environments.values import Observation, Task
from rollmill.environments.wiring import Wiring

MAX_TURNS_IN_A_ROW = 1000

# The types of message that each of TextArena's observation wrappers keeps from a player. The others show them all.
_HIDDEN_BY_WRAPPER = {
    "GameMessagesObservationWrapper": {"PLAYER_ACTION", "GAME_ADMIN"},
    "GameMessagesAndCurrentBoardObservationWrapper": {"PLAYER_ACTION", "GAME_ADMIN"},
    "GameBoardObservationWrapper": {"PLAYER_ACTION", "GAME_ADMIN", "GAME_ACTION_DESCRIPTION", "GAME_MESSAGE"},
}


class AsyncTextArenaEnvironment(AsyncEnvironment):
    """You are playing a game. Its first message gives the rules, and the form in which to write a move."""

    # It is async, and never leaves the event loop, so that the global `random` which the games use is its episode's.

    name = "textarena"

    def __init__(self, id: str, opponent: Any = None, player: int | None = None, **settings: Any) -> None:
        self._textarena = require("textarena", "textarena")
        games = self._textarena.envs.registration.ENV_REGISTRY
        if id not in games:
            near = ", ".join(difflib.get_close_matches(id, games, 3, 0.4)) or "none"
            raise ConfigError(f'TextArena has no game "{id}". The nearest are: {near}')
        if not (opponent is None or callable(opponent)):
            raise ConfigError("outside a run, opponent must be a function from a message to a move")
        allowed_players = (None, 0, 1) if opponent else (None, 0)
        if player not in allowed_players:
            raise ConfigError(f"player must be 0, or 1 in a game with an opponent, not {player}")
        set_defaults(self, name=id)
        self._id = id
        self._settings = games[id].kwargs | settings
        self._opponent = opponent
        self._player_count = 2 if opponent else 1
        self._given_player = player
        self._is_over = False

    async def preflight_run(self) -> None:
        try:
            self._start_game(0, self._player_count)
        except AssertionError as error:  # how games refuse a number of players, and also a setting
            raise ConfigError(f"{self._id}: {error}{self._advice_on_players()}") from None
        except LookupError as error:
            if not _was_raised_by_nltk(error):
                raise
            raise ConfigError(f"{self._id} needs NLTK's data, which it could not download: {explain(error)}") from None

    def _advice_on_players(self) -> str:
        """For a game that did not start: what to change, if it does start with the other number of players."""
        try:
            self._start_game(0, 1 if self._opponent else 2)
        except Exception:
            return ""
        return "; remove the opponent" if self._opponent else "; a two-player game needs an opponent"

    def _start_game(self, seed: int | None, player_count: int) -> None:
        if seed is not None:  # some games draw in their constructors
            random.seed(seed)
        self._game = self._textarena.make(self._id, **copy.deepcopy(self._settings))
        # TextArena's wrappers repeat the whole history in each observation, which a model's conversation already has.
        self._unwrapped = self._game
        self._hidden_types: set[str] = set()
        while isinstance(self._unwrapped, self._textarena.Wrapper):
            self._hidden_types.update(_HIDDEN_BY_WRAPPER.get(type(self._unwrapped).__name__, ()))
            self._unwrapped = self._unwrapped.env
        self._game.reset(num_players=player_count, seed=seed)

    def _player_for(self, seed: int | None) -> int:
        """Which player the policy is. Against an opponent the seed decides, unless the settings do."""
        if self._opponent and self._given_player is None:
            return (seed or 0) % 2
        return self._given_player or 0

    async def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        self._start_game(seed, self._player_count)
        self._player = self._player_for(seed)
        if hasattr(self._opponent, "begin"):
            self._opponent.begin(seed, self.describe())
        self._is_over = await self._let_opponent_move()
        return Observation(self._new_messages(self._player), metadata={"player": self._player})

    async def step(self, action: Any) -> Observation:
        # An opponent can forfeit before the first move. The reward still needs a step to belong to.
        if self._is_over or self._move(action):
            return self._last_observation()
        is_refused = self._was_move_refused()
        if await self._let_opponent_move():
            return self._last_observation()
        return Observation(self._new_messages(self._player), metadata={"error": True} if is_refused else None)

    def _move(self, move: object) -> bool:
        """Make a move for the player whose turn it is. Returns whether the game has ended."""
        return bool(self._game.step(str(move))[0])

    def _was_move_refused(self) -> bool:
        """Whether the player whose turn it is has been asked to move again."""
        return getattr(self._unwrapped.state, "error_count", 0) > 0

    async def _let_opponent_move(self) -> bool:
        """Returns whether the game has ended."""
        for _ in range(MAX_TURNS_IN_A_ROW):
            mover = self._unwrapped.state.current_player_id
            if mover == self._player:
                return False
            move = self._opponent(self._new_messages(mover))
            if inspect.isawaitable(move):
                move = await move
            if self._move(move):
                return True
        raise RollmillError(f"the opponent had {MAX_TURNS_IN_A_ROW} turns in a row")

    def _last_observation(self) -> Observation:
        """Close the game, and tell the policy how it went."""
        messages = self._new_messages(self._player)
        rewards, outcomes = self._game.close()
        outcomes = outcomes or {}
        outcome = outcomes.get(self._player, {})
        if outcome.get("invalid_move"):
            outcome["error"] = True
        elif self._opponent and outcomes.get(1 - self._player, {}).get("invalid_move"):
            outcome["opponent_forfeited"] = True
        reward = (rewards or {}).get(self._player)
        if reward is None:
            reward = math.nan  # which leaves the episode ungraded
        elif isinstance(reward, str):  # on an invalid move, some games swap the reward and the reason
            reason = reward
            reward = float(outcome["reason"].rpartition(" ")[2])
            outcome["reason"] = f"Invalid Move: {reason}"
        text = "\n".join(part for part in (messages, outcome.get("reason")) if part)
        return Observation(text, reward, done=True, metadata=outcome)

    def _new_messages(self, player: int) -> str:
        """What the others have said to a player since it was last told, one message to a line."""
        state = self._unwrapped.state
        hidden_types = self._hidden_types
        if state.current_player_id == player:
            _, messages = self._unwrapped.get_observation()
            # The reason for a refusal is the player's own, and without it there would be nothing to show.
            if self._was_move_refused():
                hidden_types = hidden_types - {"GAME_ADMIN"}
        else:  # TextArena hands out only the messages of the player whose turn it is
            messages = state.observations[player]
            state.observations[player] = []
        names = (state.role_mapping or {}) | {self._textarena.GAME_ID: "GAME"}
        lines = []
        for sender, text, message_type in messages:
            if sender != player and getattr(message_type, "name", None) not in hidden_types:
                name = names.get(sender, f"Player {sender}")
                lines.append(f"[{name}] {text}")
        return "\n".join(lines)


def _was_raised_by_nltk(error: LookupError) -> bool:
    """NLTK has no exception type for missing data, so only the place tells it from a game's own failed lookup."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module: str = frames[-1].f_globals.get("__name__", "")
    return module.partition(".")[0] == "nltk"


class TextArenaEnvironment(BlockingForm):
    """The blocking form of AsyncTextArenaEnvironment, whose docstring replaces this one."""

    _wiring = Wiring(AsyncTextArenaEnvironment, takes_opponent=True)
