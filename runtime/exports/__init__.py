"""A stored run in the formats that trainers load. All of it runs in the user's process, without Ray.

`export` joins three parts: a `selection` chooses the episodes, a `format` turns them into rows, and `files` writes
those. The formats are in `chats`, `tokens`, `transitions`, `minari`, `atif`, `task_file` and `run_copy`. `reasons`
names why an episode is left out. `film` writes the video of `replay --video`.
"""
