# The guessing game, solved by a policy from a file of your own.
environment: guessing
policy: ../examples/binary_search.py:BinarySearch
tasks: 1000
output: ../runs/guessing_scripted
