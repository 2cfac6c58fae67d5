"""Three-turn episodes on Inspect. Usage: URL EPISODES IN_FLIGHT"""

import os
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser
from inspect_ai.solver import Generate, Solver, TaskState, solver, system_message


@solver
def doors() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        for room in (1, 2):
            state = await generate(state)
            state.messages.append(ChatMessageUser(content=f"You are in room {room}."))
        return await generate(state)

    return solve


url, episodes, in_flight = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.environ["MOCK_API_KEY"] = "none"
task = Task(
    dataset=[Sample(input="You are in room 0.") for _ in range(episodes)],
    solver=[system_message("Choose a door in each room."), doors()],
)
(log,) = eval(
    task,
    model="openai-api/mock/mock",
    model_base_url=url,
    max_connections=in_flight,
    display="none",
    log_realtime=False,
)
assert log.status == "success", log.error
