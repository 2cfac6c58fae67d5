"""Questions about a stored run. All of it runs in the user's process, without Ray.

`audit` is `rollmill verify`. `stats`, with its `estimates`, `scores` and `causes`, is `rollmill stats` for one run, and
`paired_runs` for two. `browsing/` answers the viewer. All but `audit` load a run's short columns into a scratch
`database`, so that a run of any size fits in memory.
"""
