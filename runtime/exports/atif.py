"""`atif`: each episode as a trajectory in Harbor's Agent Trajectory Interchange Format."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollmill.core.errors import ConfigError
from rollmill.environments.values import Action, as_text
from rollmill.policies.llm import space_text
from rollmill.policies.llm.images import Pixels, image_part, to_png
from rollmill.policies.sequences import add_call, prompt_ids_of
from rollmill.policies.token_paths import TokenPaths
from rollmill.policies.transcript import Message
from rollmill.runtime.exports.files import Output, table_file
from rollmill.runtime.exports.format import Format, origin
from rollmill.runtime.exports.threads import Thread, is_tree, main_thread, threads_of
from rollmill.runtime.rollouts import Rollout

SCHEMA_VERSION = "ATIF-v1.8"
_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_CALL_FIELD_BY_METRIC = {
    "prompt_tokens": "prompt_tokens",
    "completion_tokens": "completion_tokens",
    "cached_tokens": "cached_tokens",
    "cost_usd": "cost",
}

Json = dict[str, Any]


class Atif(Format):
    """One trajectory to a line. A model's episode is its conversation, and any other's is its steps."""

    takes_several_runs = True  # since `session_id` has the run's id

    def open(self, path: Path) -> Output:
        if path.suffix.lower() != ".jsonl":
            raise ConfigError(f"the name of an ATIF export must end in .jsonl, and {path.name} does not")
        return table_file(path, self.schema)

    def rows_of(self, episode: Rollout, advantage: float | None, is_best: bool) -> Iterator[Json]:
        manifest = self.run.manifest
        name = f"{manifest.run_id}-{episode.round}-{episode.task_index}-{episode.sample}"
        agent = {"name": manifest.config["policy"]["type"], "version": str(episode.policy_version)}
        main, *others = self._trajectories(episode, agent)
        if others:
            main["subagent_trajectories"] = [
                {"trajectory_id": f"{name}-{number}", **other} for number, other in enumerate(others, start=1)
            ]
        yield {
            **main,
            "session_id": name,
            "final_metrics": _final_metrics(episode, len(main["steps"])),
            "extra": {
                **origin(episode),
                "sample": episode.sample,
                "reward": episode.total_reward,
                "stop_reason": episode.stop_reason,
                "flags": episode.flags,
            },
        }

    def _trajectories(self, episode: Rollout, agent: Json) -> Iterator[Json]:
        """The main one comes first."""
        if not episode.messages:
            yield _trajectory(agent, _steps_of_script(episode))
            return
        threads = threads_of(episode) if is_tree(episode) else []
        if threads:
            self.count_joins(sum(len(thread.calls) for thread in threads), len(threads))
            main = main_thread(threads, episode)
            threads.sort(key=lambda thread: thread is not main)
        else:
            calls = {call["reply"]: number for number, call in enumerate(episode.calls)}
            threads = [Thread(list(range(len(episode.messages))), episode.tools, calls)]
        metrics = list(_metrics_of(episode.calls))
        model = episode.calls[0]["model"] if episode.calls else None
        for thread in threads:
            described = _without_none(agent | {"model_name": model, "tool_definitions": thread.tools})
            yield _trajectory(described, _steps_of_conversation(episode, thread, metrics))


def _trajectory(agent: Json, steps: Iterator[Json]) -> Json:
    numbered = [{"step_id": number, **step} for number, step in enumerate(steps, start=1)]
    return {"schema_version": SCHEMA_VERSION, "agent": agent, "steps": numbered}


def _without_none(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _steps_of_conversation(episode: Rollout, thread: Thread, all_metrics: list[Json]) -> Iterator[Json]:
    """A tool's result belongs to the step that called it."""
    calls = {place: episode.calls[number] for place, number in thread.calls.items()}
    metrics = {place: all_metrics[number] for place, number in thread.calls.items()}
    step: Json = {}
    for place, message in enumerate(thread.messages(episode)):
        called = [call["tool_call_id"] for call in step.get("tool_calls", ())]
        if message["role"] == "tool" and message.get("tool_call_id") in called:
            result = {"source_call_id": message["tool_call_id"], "content": _content(message.get("content"))}
            step.setdefault("observation", {"results": []})["results"].append(result)
            continue
        if step:
            yield step
        if message["role"] == "assistant":
            step = _agent_step(message, calls.get(place), metrics.get(place))
        else:
            source = "system" if message["role"] in ("system", "developer") else "user"
            step = {"source": source, "message": _content(message.get("content"))}
    yield step


def _agent_step(message: Message, call: Json | None, metrics: Json | None) -> Json:
    """Without a call, the message was part of the task's prompt, or the agent copied it there."""
    step = {
        "source": "agent",
        "message": _content(message.get("content")),
        "reasoning_content": message.get("reasoning_content") or message.get("reasoning") or None,
        "tool_calls": [_tool_call(tool_call) for tool_call in message.get("tool_calls") or ()] or None,
    }
    if call is None:
        return _without_none(step | {"is_copied_context": True})
    return _without_none(step | {"model_name": call["model"], "llm_call_count": 1, "metrics": metrics})


def _tool_call(tool_call: Json) -> Json:
    function = tool_call["function"]
    converted = {"tool_call_id": tool_call["id"], "function_name": function["name"]}
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(function["arguments"], parse_constant=str)
        if isinstance(arguments, dict):
            return converted | {"arguments": arguments}
    return converted | {"arguments": {}, "extra": {"unparsed_arguments": function["arguments"]}}


def _metrics_of(calls: list[Json]) -> Iterator[Json]:
    """ATIF wants each call's whole prompt, where the dataset has only what is new."""
    paths = TokenPaths()
    for number, call in enumerate(calls):
        add_call(paths, number, call)
        metrics = {name: call[field] for name, field in _CALL_FIELD_BY_METRIC.items()}
        if call["new_prompt_ids"] is not None and call["completion_ids"] is not None:
            prompt_ids = prompt_ids_of(paths, number, call)
            metrics |= {"prompt_token_ids": prompt_ids, "completion_token_ids": call["completion_ids"]}
            if call["logprobs"] and None not in call["logprobs"]:
                metrics["logprobs"] = call["logprobs"]
        yield _without_none(metrics)


def _final_metrics(episode: Rollout, step_count: int) -> Json:
    totals: Json = {"total_steps": step_count}
    for name, field in _CALL_FIELD_BY_METRIC.items():
        values = [call[field] for call in episode.calls]
        if values and None not in values:
            totals[f"total_{name}"] = sum(values)
    return totals


def _content(content: str | list[Json] | None) -> str | list[Json]:
    if not isinstance(content, list):
        return content or ""
    return [_part(part) for part in content]


def _part(part: Json) -> Json:
    """A picture's path is its data URL. A part of a kind that ATIF lacks is kept as JSON text."""
    url = part["image_url"]["url"] if part.get("type") == "image_url" else ""
    media_type = url.removeprefix("data:").partition(";")[0]
    if media_type in _MEDIA_TYPES:
        return {"type": "image", "source": {"media_type": media_type, "path": url}}
    return {"type": "text", "text": part["text"] if part.get("type") == "text" else json.dumps(part)}


def _steps_of_script(episode: Rollout) -> Iterator[Json]:
    prompt = episode.task.get("prompt")
    first = _observation(episode, 0)
    if isinstance(prompt, str) and prompt not in as_text(episode.observations[0]):
        yield {"source": "user", "message": prompt}
    yield {"source": "user", "message": first}
    for number, action in enumerate(episode.actions, start=1):
        step: Json = {"source": "agent", "message": "", "llm_call_count": 0}
        result: Json = {"content": _observation(episode, number)}
        if isinstance(action, Action):
            result["source_call_id"] = call_id = f"call_{number}"
            arguments = json.loads(json.dumps(action.parameters, default=str), parse_constant=str)
            step["tool_calls"] = [{"tool_call_id": call_id, "function_name": action.name, "arguments": arguments}]
        else:
            step["message"] = space_text.show(action, [])
        yield step | {"observation": {"results": [result]}}


def _observation(episode: Rollout, number: int) -> str | list[Json]:
    data = episode.observations[number]
    pictures: list[Pixels] = []
    if isinstance(data, dict):
        text = "\n".join(f"{key}: {space_text.show(value, pictures)}" for key, value in data.items())
    else:
        text = space_text.show(data, pictures)
    images = [*map(to_png, pictures), *filter(None, [episode.images[number]])]
    return _content([{"type": "text", "text": text}, *map(image_part, images)]) if images else text
