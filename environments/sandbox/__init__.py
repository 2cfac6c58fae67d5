"""Where an agent's commands run.

- `contract` is the seam, `spec` a sandbox's settings, and `registry` names the providers: `bubblewrap`, `containers`
  and `unsandboxed`.
- Those three share `piped`. A `launcher` stays in the sandbox and starts `jobs`, of which a `lasting_shell` is one.
  `disk_space` limits what they write.
- `images` gets an image from an `engine`, once for each node. `transfer` copies folders in and out.
- `results` is what a command wrote, and `observations` how the agent is shown that.
- `workspace` is the folder of `cli` and `file`, and `sensitive_paths` names the files that safe mode withholds.
"""
