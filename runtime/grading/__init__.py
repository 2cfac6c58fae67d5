"""Graders, which run in the actor after an episode. One that cannot grade raises, and the episode is ungraded.

`grader` loads and calls any grader, and `processes` gives a user's grader processes of its own. The built-in ones are
in `answers`, `replies`, `command`, `named_tests`, `page` and `judge`. `checker`, `checker_probes` and `solutions` serve
`command`; `hidden_suite`, `protected_paths` and `pytest_program` serve `named_tests`. `references` is for `check`.
"""
