task: sql
reward:
  design: partial
model: $FOLDER/base
revision: null
template_arguments: {}
data: $FOLDER/questions.jsonl
eval_data: null
db: $FOLDER/shelves.sql
holdout: 0.25
max_prompt_tokens: 2048
steps: 2
prompts_per_step: 2
rollouts_per_prompt: 6
max_new_tokens: 24
temperature: 1.3
seed: 0
algorithm: grpo
beta: 0.04
clip_low: null  # the algorithm's own: 0.2 for grpo
clip_high: null  # the algorithm's own: 0.2 for grpo
updates_per_batch: 1
learning_rate: 0.01
warmup_steps: 5
weight_decay: 0.0
max_grad_norm: 1.0
skip_flat_groups: true
device: cpu
precision: fp32
token_budget: 640
compile: false
out: null
save_every: 0
eval_examples: 256
eval_every: 0
samples: 0
general: none
validation: []
trackers: []
lora_rank: 2
schedule: linear
resample: 0
prompts_per_topic: 4
answer_opening: '```sql

  '
stop_text: '```'
warm_start: 10
warm_prompts_per_step: 2
warm_learning_rate: 0.005
columns: {}
system: null
raw_prompts: false
prompt_version: 2
retry: false
