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

  # In bf16, which is quicker where the CPU has it. The steps are chosen to take about equal time.
  sql-64-steps: &sql-64 {<<: *sql, precision: bf16, steps: 64, rollouts_per_prompt: 8}
  sql-tail: {<<: *sql-64, algorithm: tail}
  sql-half-rate: {<<: *sql-64, learning_rate: 6e-5}
  sql-rank-128: {<<: *sql-64, lora_rank: 128, learning_rate: 3.5e-5}
  sql-hot: {<<: *sql-64, learning_rate: 9e-5, temperature: 1.4}
  sql-partial: {<<: *sql-64, learning_rate: 9e-5, reward: {design: partial}}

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

  tickets-48-steps: &tickets-48 {<<: *tickets, precision: bf16, steps: 48}
  tickets-rank-128: {<<: *tickets-48, lora_rank: 128, learning_rate: 7e-5}

  # In a folder spider/, as docs/results.md describes. The recorded trials compared a query's cost with the
  # reference's alone, not with its siblings'.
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
    reward: {design: partial}
  spider-warm: {<<: *spider, warm_start: 80, warm_learning_rate: 2e-4, steps: 0}
