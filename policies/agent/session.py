"""One attempt of an agent: it turns what the agent does into actions, for the runner to take."""

import asyncio
import contextlib
import json
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from rollmill.core.errors import RollmillError
from rollmill.core.execution.run_context import queueing
from rollmill.core.redaction import MASK, redact
from rollmill.environments.outcomes import Flag, StopReason
from rollmill.environments.question import question_in
from rollmill.environments.sandbox.results import Output
from rollmill.environments.terminal.actions import TerminalActions
from rollmill.environments.values import Action, Observation
from rollmill.policies.agent.mcp_server import ActionServer
from rollmill.policies.agent.model_calls import ModelCalls
from rollmill.policies.agent.program import Briefing, Ending, Program, Running
from rollmill.policies.agent.proxy import Access, Proxy
from rollmill.policies.contract import EndEpisode, EpisodeContext
from rollmill.policies.llm.thinking import without_thinking
from rollmill.policies.models.completions import CompletionClient
from rollmill.policies.transcript import AGENTS_ANSWER, is_conversation

STDERR = "agent-stderr.txt"
MAX_STDERR_BYTES = 20_000
CALLS_AFTER_THE_END = 2
WAIT_AFTER_THE_END_S = 30.0
WAIT_FOR_KILL_S = 5.0
POLL_INTERVAL_S = 0.2


class _StartedAgent(NamedTuple):
    """One run of the agent, and the task that waits for its end."""

    running: Running
    waiting: asyncio.Task[Ending]


class AgentSession:
    """The agent's runner enters `running`, and calls `next_action` until the episode is over, in the actor."""

    def __init__(
        self,
        program: Program,
        proxy: Proxy,
        client: CompletionClient,
        context: EpisodeContext,
        max_calls: int,
        version: Callable[[], int],
    ) -> None:
        self._program = program
        self._proxy = proxy
        self._context = context
        self._calls = ModelCalls(client, context, max_calls, version, self._interrupt)
        self.transcript = self._calls.tree.transcript
        self._interruption: Exception | None = None
        self._has_news = asyncio.Event()
        self._requests: deque[tuple[Any, asyncio.Future[Observation | None]]] = deque()
        self._awaited: asyncio.Future[Observation | None] | None = None
        self._is_over = False
        self._agent: _StartedAgent | None = None
        self._closing = contextlib.AsyncExitStack()
        self._has_run = False
        self._was_out_of_time = False
        self._stderr = Output(MAX_STDERR_BYTES)
        self._unused_answer = ""

    def _interrupt(self, cause: Exception) -> None:
        """The first fault counts, and outranks a limit."""
        if self._interruption is None or isinstance(self._interruption, EndEpisode):
            self._interruption = cause
        self._has_news.set()

    @contextlib.asynccontextmanager
    async def running(self, first: Observation, terminal: TerminalActions | None) -> AsyncIterator[None]:
        """At the end, the key is revoked and the agent is killed. Raises a fault that the agent swallowed."""
        self._terminal = terminal
        self._actions = ActionServer(self._context.environment, first, self._take_step)
        try:
            with self._proxy.admitting(Access(self._calls, self._actions, self._interrupt)) as self._key:
                yield
        finally:
            self._refuse_steps()
            with queueing():
                await self._calls.close()
                await self._stop_agent()
            if self._interruption and not isinstance(self._interruption, EndEpisode):
                raise self._interruption

    async def _take_step(self, action: Any) -> Observation | None:
        if self._is_over:
            return None
        result: asyncio.Future[Observation | None] = asyncio.get_running_loop().create_future()
        self._requests.append((action, result))
        self._has_news.set()
        return await asyncio.shield(result)

    def _refuse_steps(self) -> None:
        self._is_over = True
        self._deliver(None)
        while self._requests:
            _, result = self._requests.popleft()
            result.set_result(None)

    def _deliver(self, observation: Observation | None) -> None:
        if self._awaited:
            self._awaited.set_result(observation)
        self._awaited = None

    async def next_action(self, observation: Observation) -> Any:
        """The agent's next action over MCP, or else its final answer. Raises EndEpisode, or a fault."""
        self._deliver(observation)
        if self._agent is None:
            await self._start_agent(observation)
        assert self._agent
        while not (self._interruption or self._requests or self._agent.waiting.done() or self._is_out_of_time()):
            await self._wait_for_news()
        if self._interruption:
            raise self._interruption
        if self._requests:
            action, self._awaited = self._requests.popleft()
        else:
            action = await self._final_action()
        self._calls.note_step(action)
        return action

    def _is_out_of_time(self) -> bool:
        return self._terminal is not None and not self._context.clock.is_paused and self._terminal.time_left() <= 0

    async def _wait_for_news(self) -> None:
        self._has_news.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_INTERVAL_S if self._terminal else None):
                await self._has_news.wait()

    async def _start_agent(self, observation: Observation) -> None:
        """It runs again only for a later step of a Harbor task, whose observation has a new goal."""
        if not self._has_run:
            prompt = _as_prompt(self._context.task.get("prompt")) or self._actions.briefing
            if self._terminal and self._context.task.get("prompt") is None:
                prompt = observation.data.get("goal", prompt)
        elif self._terminal and "goal" in observation.data:
            prompt = observation.data["goal"]
        else:
            raise EndEpisode(StopReason.AGENT_FINISHED, "the agent gave its answer, and the environment went on")
        self._has_run = True
        briefing = Briefing(prompt, self._actions.first_observation, self._key)
        with queueing():
            running = await self._program.start(briefing, self._proxy, self._terminal, self._closing)
        waiting = asyncio.create_task(running.wait())
        waiting.add_done_callback(lambda _: self._has_news.set())
        self._agent = _StartedAgent(running, waiting)

    async def _final_action(self) -> Any:
        if self._is_out_of_time():
            self._was_out_of_time = True
            with queueing():
                await self._stop_agent()
            return Action("finish")
        with queueing():
            ending = await self._stop_agent()
        if ending.could_not_start and not self.transcript.calls:
            raise RollmillError(ending.crash)
        answer = without_thinking(ending.answer.replace(self._key, MASK))
        self._unused_answer = answer
        if self._calls.overflow:
            raise self._calls.overflow
        if ending.crash:
            raise EndEpisode(StopReason.AGENT_ERROR, ending.crash.replace(self._key, MASK)[:1000])

        environment = self._context.environment
        finish = next((spec for spec in environment.actions if spec.name == "finish"), None)
        takes_answer = finish is not None and "answer" in finish.parameters.get("properties", {})
        takes_text = not (environment.actions or environment.action_space is not None or self._calls.steps)
        if takes_answer or takes_text:
            self._unused_answer = ""
            return answer if takes_text else Action("finish", {"answer": answer})
        if finish and not finish.parameters.get("required"):
            return Action("finish")
        raise EndEpisode(StopReason.AGENT_FINISHED, "the agent ended before the environment did")

    async def let_agent_finish(self, last: Observation) -> None:
        """After an action of its own has ended the episode, it gets the result, and may have a last word."""
        self._deliver(last)
        self._refuse_steps()
        if self._agent and last.done:
            self._calls.allow_only(CALLS_AFTER_THE_END)
            with queueing():
                await asyncio.wait([self._agent.waiting], timeout=WAIT_AFTER_THE_END_S)

    async def has_timed_out(self) -> bool:
        """Whether the agent's own timeout cost it its last call. Raises CallGivenUp if that was the server's doing."""
        with queueing():
            return not self._was_out_of_time and await self._calls.has_timed_out()

    def without_key(self, artifacts: dict[str, bytes]) -> dict[str, bytes]:
        """An agent may have written its variables to a file."""
        key = self._key.encode()
        if any(key in content for content in artifacts.values()):
            self._context.flags.add(Flag.SECRET_REDACTED)
        return {name: content.replace(key, MASK.encode()) for name, content in artifacts.items()}

    async def _stop_agent(self) -> Ending:
        """Raises what its sandbox did."""
        agent, self._agent = self._agent, None
        async with self._closing:
            if agent is None:
                return Ending()
            running, waiting = agent
            try:
                if not waiting.done():
                    await running.kill()
                    await asyncio.wait([waiting], timeout=WAIT_FOR_KILL_S)
            finally:
                if waiting.cancel():
                    await asyncio.wait([waiting], timeout=WAIT_FOR_KILL_S)
            has_ended = waiting.done() and not waiting.cancelled()
            ending = waiting.result() if has_ended else Ending(crash="it was cancelled")
        self._stderr.add(redact(ending.stderr.replace(self._key, MASK)).encode())
        return ending

    def artifacts(self) -> dict[str, bytes]:
        texts = {STDERR: self._stderr.text(), AGENTS_ANSWER: self._unused_answer}
        return {name: text.encode(errors="replace") for name, text in texts.items() if text}


def _as_prompt(prompt: object) -> str:
    """A conversation of several messages is written out, since an agent takes one text."""
    if prompt is None or isinstance(prompt, str):
        return prompt or ""
    if not is_conversation(prompt):
        return json.dumps(prompt, ensure_ascii=False)
    if len(prompt) == 1:
        return str(question_in(prompt))
    return "\n\n".join(f"{message['role']}: {question_in([message])}" for message in prompt)
