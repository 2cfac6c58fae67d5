# 100,000 CartPole episodes under a seeded random policy.
environment:
  type: gymnasium
  id: CartPole-v1
policy: random
tasks: 100000
output: ../runs/cartpole
