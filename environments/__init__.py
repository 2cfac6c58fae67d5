"""What a policy acts on.

`base` is the contract that every environment keeps, `values` is what passes through it, and `handle` is how the
runtime calls one. `registry` names the built-in environments: the small ones are modules here, and `shell/`,
`terminal/`, `harbor/`, `web/` and `adapters/` hold the rest. `sandbox/` confines their commands and files, `answers/`
compares a reply with what is expected, and `lanes/` steps many Gymnasium environments together.
"""
