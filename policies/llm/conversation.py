"""One episode's conversation with a model."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from rollmill.environments.outcomes import Flag, StopReason
from rollmill.environments.values import Observation
from rollmill.policies.contract import EndEpisode, EpisodeContext, Player
from rollmill.policies.llm import prompt_growth
from rollmill.policies.llm.latest_pages import LatestPages, without_page
from rollmill.policies.llm.messages import MessageBuilder, paragraphs
from rollmill.policies.llm.reply_formats import RequestedAction, reply_format_for
from rollmill.policies.llm.settings import PlaySettings
from rollmill.policies.models.advice import warn
from rollmill.policies.models.completions import Request, tokens_of
from rollmill.policies.models.recording import call_seed, record_reply
from rollmill.policies.models.responses import Reply
from rollmill.policies.models.router import Affinity
from rollmill.policies.transcript import Call, Message, Transcript
from rollmill.policies.uniform import Sampler, can_sample

Model = Callable[[Request], Awaitable[Reply]]
"""`CompletionClient.complete`, or something that stands in for it."""


class LLMPlayer(Player):
    """Shows a model each observation, takes the actions from its replies, and keeps the transcript.

    The episode loop uses it as any `Player`. `GymnasiumAgent`, whose user writes the loop, calls `start`, `observe`
    and `decide` instead, in the user's own process.
    """

    transcript: Transcript

    def __init__(
        self,
        model: Model,
        settings: PlaySettings,
        version: Callable[[], int] = lambda: 0,
        latest_pages: int | None = None,
    ) -> None:
        """`version` gives the policy's version at the moment of a call, since it may change within an episode."""
        self._model = model
        self._settings = settings
        self._version = version
        self._page_count = latest_pages
        self._warned_of: set[str] = set()

    async def begin(self, context: EpisodeContext) -> None:
        self.start(context)

    def start(self, context: EpisodeContext) -> None:
        """`begin`, for callers with no event loop. Raises ConfigError if the actions cannot be written as text."""
        self._context = context
        self.reply_format = reply_format_for(self._settings, context.environment)
        self.transcript = Transcript(tools=self.reply_format.fields.get("tools"))
        self.total_reward: float = 0
        self._builder = MessageBuilder(self.transcript.messages, context.flags)
        self._affinity = Affinity(context.group)
        self._queued: deque[RequestedAction] = deque()  # what the last reply asked for, and is not yet dealt with
        self._in_progress: RequestedAction | None = None  # the action whose observation is awaited
        self._steps = 0
        self._tokens_used = 0
        self._previous_ids: list[int] | None = None  # the last call's prompt and completion
        self._sampler: Sampler | None = None
        self._growth = prompt_growth.PromptGrowth()
        self._latest = LatestPages(self._page_count, self.transcript.messages) if self._page_count else None

        if system_text := self._system_text():
            self._builder.append("system", system_text)
        self._builder.add_task_prompt(context.task.get("prompt"))

    def _system_text(self) -> str:
        settings = self._settings
        instructions = settings.instructions
        if instructions is None:
            instructions = self._context.environment.instructions
        goal = self.reply_format.action_format.goal
        return paragraphs([settings.system, instructions, goal, self.reply_format.instructions])

    async def act(self, observation: Observation) -> Any:
        self.observe(observation)
        return await self.decide()

    def observe(self, observation: Observation) -> str:
        """Take in an observation, and return the text that the model will see of it."""
        taken = self._in_progress
        self._in_progress = None
        reward = observation.reward
        if taken is None and not reward:
            reward = 0  # a reset is shown as "Reward: 0", not 0.0
        self.total_reward += reward

        text, images = self.reply_format.action_format.show(observation, reward, self.total_reward)
        self._builder.add_images(images)
        if taken is None:
            self._add_first_observation(observation, text)
        else:
            self._add_result(taken, text)
        if self._latest:
            self._latest.add_pictures(len(images))
            if shortened := without_page(observation):
                short_text, _ = self.reply_format.action_format.show(shortened, reward, self.total_reward)
                is_tool_result = taken is not None and bool(taken.call_id)
                self._latest.add_page(text, short_text, len(self.transcript.messages) - 1 if is_tool_result else None)
        return text

    def _add_first_observation(self, observation: Observation, text: str) -> None:
        # An environment may show the task's prompt itself, and the model should not read it twice.
        goal = observation.data.get("goal") if isinstance(observation.data, dict) else text
        if self._builder.repeats_task_prompt(text):
            return
        if isinstance(goal, str):
            self._builder.retract_text(goal)
        self._builder.add_text(text)

    def _add_result(self, taken: RequestedAction, text: str) -> None:
        self._steps += 1
        is_fallback = taken.problem is not None
        if not is_fallback:
            self.transcript.calls[-1].step_count += 1
        prefix = self.reply_format.observation_prefix
        if not text.startswith(prefix):
            text = prefix + text
        self._answer(taken, text)

    async def decide(self) -> Any:
        """The next action: one left from the last reply, one from a new reply, or the fallback.

        Raises EndEpisode at the token limit, on an overflow, or when no reply is usable and there is no fallback. The
        model's other errors pass through.
        """
        attempts = 0
        last_mistake = RequestedAction()
        while True:
            while self._queued:
                requested = self._queued.popleft()
                if requested.problem is None:
                    self._in_progress = requested
                    return requested.action
                last_mistake = requested
                self._report_problem(requested)
            if attempts == self._settings.reply_attempts:
                return self._fall_back(last_mistake)
            await self._call_model()
            attempts += 1

    def finish(self, unseen: Observation | None) -> None:
        if unseen is not None:
            self.observe(unseen)
        # A history is valid only if each of its tool calls has an answer.
        for requested in (self._in_progress, *self._queued):
            if requested and requested.call_id:
                self._answer(requested, "Error: the episode ended before this call had a result.")
        if self._builder.has_pending_content:
            self._builder.flush()

    def conversation(self) -> list[Message]:
        """The messages so far, with the one that is not yet sent."""
        messages = list(self.transcript.messages)
        if pending := self._builder.pending_message():
            messages.append(pending)
        return messages

    def random_action(self) -> Any:
        """Drawn from the episode's seed."""
        if self._sampler is None:
            self._sampler = Sampler(self._context.environment)
            self._sampler.seed(self._context.seed)
        return self._sampler.draw()

    def _warn_once(self, event: str, advice: str) -> None:
        if event not in self._warned_of:
            self._warned_of.add(event)
            warn(event, advice)

    def _report_problem(self, requested: RequestedAction) -> None:
        if requested.advice:
            self._warn_once("tool_call_left_in_text", requested.advice)
        text = f"Error: {requested.problem}."
        if not requested.call_id:
            text += f" {self.reply_format.reminder}"
        self._answer(requested, text)

    def _answer(self, requested: RequestedAction, text: str) -> None:
        if requested.call_id:
            self._builder.append("tool", text, tool_call_id=requested.call_id)
        else:
            self._builder.add_text(text)

    def _fall_back(self, mistake: RequestedAction) -> Any:
        """A random action in place of the model's, or else the end of the episode."""
        if not self._may_act_at_random():
            detail = f"no usable reply in {self._settings.reply_attempts} tries: {mistake.problem}"
            if mistake.advice:
                detail += f" ({mistake.advice})"
            raise EndEpisode(StopReason.INVALID_ACTION, detail)
        action = self.random_action()
        self._in_progress = RequestedAction(action, mistake.problem)
        self._context.flags.add(Flag.FALLBACK_ACTION)
        self.transcript.calls[-1].flags.append(str(Flag.FALLBACK_ACTION))
        self._builder.add_text(f"This random action was taken in your place: {action}")
        return action

    def _may_act_at_random(self) -> bool:
        environment = self._context.environment
        match self._settings.on_invalid:
            case "auto":
                return environment.action_space is not None
            case "random":
                return can_sample(environment)
            case "stop":
                return False

    async def _call_model(self) -> None:
        """Make one call, record it, and queue what its reply asks for."""
        context = self._context
        messages = self.transcript.messages
        calls = self.transcript.calls
        if ending := context.token_limit_reached(self._tokens_used):
            raise ending

        self._builder.flush()
        if self._latest:
            self._latest.shorten()
        call = self._next_call()
        request = Request(
            messages=self._prompt_for(call),
            fields=self.reply_format.fields,
            seed=call_seed(context.seed, len(calls)),
            affinity=self._affinity,
            clock=context.clock,
            task_id=context.task_id,
        )
        reply = await self._model(request)

        self._tokens_used += sum(tokens_of(request, reply))
        if call.prompt_from == 0:
            self._check_prompt_was_whole(request, reply)
        self._queued.extend(self._read(reply))
        self._record(reply, call)
        calls.append(call)
        messages.append(reply.message)

    def _prompt_for(self, call: Call) -> list[Message]:
        if self._latest:
            return self._latest.prompt_for(call, len(self.transcript.tools or ()))
        messages = self.transcript.messages
        return messages[: call.prompt_head] + messages[call.prompt_from :]

    def _check_prompt_was_whole(self, request: Request, reply: Reply) -> None:
        self._growth.add(request.messages, reply.prompt_tokens)
        if self._growth.has_stopped:
            reply.flags.add(Flag.PROMPT_TRUNCATED)
            self._warn_once("prompt_truncated", prompt_growth.ADVICE)

    def _next_call(self) -> Call:
        """With `history`, its prompt is what came before the first reply, and the last so many turns."""
        calls = self.transcript.calls
        history = self._settings.history
        call = Call(
            prompt_head=0,
            prompt_from=0,
            reply=len(self.transcript.messages),
            first_step=self._steps,
            policy_version=self._version(),
            parent=len(calls) - 1 if calls else None,
        )
        if history and len(calls) > history:
            call.prompt_head = calls[0].reply
            call.prompt_from = calls[-history].reply
        return call

    def _read(self, reply: Reply) -> list[RequestedAction]:
        if Flag.UNPARSED_BY_SERVER in reply.flags:
            requested = [RequestedAction(problem="the reply could not be parsed")]
        else:
            requested = self.reply_format.read(reply, len(self.transcript.calls))
        if any(one.problem for one in requested):
            reply.flags.add(Flag.MALFORMED_REPLY)
        return requested

    def _record(self, reply: Reply, call: Call) -> None:
        record_reply(reply, call, self._previous_ids)
        self._context.flags.update(reply.flags)
        self._previous_ids = None
        if reply.tokens and reply.tokens.prompt_ids is not None:
            self._previous_ids = reply.tokens.prompt_ids + (reply.tokens.completion_ids or [])
