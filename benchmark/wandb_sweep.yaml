# From the root of a checkout: wandb sweep benchmark/wandb_sweep.yaml, then the `wandb agent` line that it prints.
program: train_policy_sentiment.py
method: grid
metric: {name: eval/judge, goal: maximize}
parameters:
  kl_coef: {values: [0.05, 0.15]}
  whiten_rewards: {values: [true, false]}
  seed: {values: [1, 2, 3]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --preset=small
  - --kl-target=None
  - --eval-interval=7
  - --track
  - ${args}
