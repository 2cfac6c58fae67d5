"""Whether a reply gives the expected answer, for the `question` environment and the answer graders.

`extraction` finds the answer in a reply, `numbers` and `letters` read it, and `matching` compares it.
`hedges` says when the words around an answer take it back, and `equations` when its arithmetic is false.
`math_reading` finds a formula, with `math_words` and `math_notation`, and `math_matching` compares it, through a
`math_pool` of sandboxed processes.
"""
