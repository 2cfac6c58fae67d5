# A two-player game against a second policy. Needs the textarena extra.
environment:
  type: textarena
  id: TicTacToe-v0
  opponent: ../examples/solvers.py:any_free_cell
policy: ../examples/solvers.py:any_free_cell
tasks: 20
output: ../runs/textarena
