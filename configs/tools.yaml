# Plain Python functions as tools, on tasks from a spreadsheet.
environment:
  type: tools
  functions: [../examples/calculator.py]
policy: ../examples/solvers.py:Reckoner
tasks:
  path: ../examples/sums.csv
  columns: {prompt: Question, answer: Solution}
graders: [numeric]
output: ../runs/tools
