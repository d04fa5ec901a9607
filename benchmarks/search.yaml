# The search for the built-in tasks' recipes. search.py runs a trial by name, and search.jsonl has the results.
# A trial names each setting that the search varies, so that it does not follow the recipe that it chose.
all: {precision: fp32, eval_examples: 0, general: none, schedule: linear}

trials:
  sql: &sql
    task: sql
    steps: 40
    prompts_per_step: 4
    lora_rank: 32
    algorithm: grpo
    kl: summed
    beta: 0.06
    update_rule: whitened
    learning_rate: 1.2e-4
    warmup_steps: 2

  tickets: &tickets
    task: json
    steps: 24
    prompts_per_step: 8
    rollouts_per_prompt: 32
    lora_rank: 32
    algorithm: tail
    kl: summed
    beta: 0.06
    update_rule: whitened
    learning_rate: 2e-4
    warmup_steps: 2

  tickets-72-steps: {<<: *tickets, steps: 72}

  # In a folder spider/, as docs/results.md describes.
  spider: &spider
    task: sql
    data: spider/train_spider.json
    db: spider/database
    max_prompt_tokens: 400
    precision: bf16
    steps: 40
    prompts_per_step: 4
    lora_rank: 32
    algorithm: grpo
    kl: sampled
    beta: 0.04
    update_rule: adamw
    learning_rate: 4e-5
    warmup_steps: 5
    reward: {design: partial, siblings: false}
  spider-warm: {<<: *spider, warm_start: 80, warm_learning_rate: 2e-4, steps: 0}
