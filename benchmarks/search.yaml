# The search for the built-in tasks' recipes. search.py runs a trial by name, and search.jsonl has the results.
all: {precision: bf16, eval_examples: 0, general: none}

trials:
  sql: &sql
    task: sql
    steps: 40
    prompts_per_step: 4
    lora_rank: 32
    learning_rate: 2e-5
    schedule: linear
  sql-rate-6e-5: {<<: *sql, learning_rate: 6e-5}
  sql-dr-grpo: {<<: *sql, learning_rate: 6e-5, algorithm: dr_grpo}
  sql-all-weights: {<<: *sql, lora_rank: 0, learning_rate: 1.5e-6, skip_flat_groups: true, prompts_per_topic: 4,
    answer_opening: "```sql\n", stop_text: "```"}
  sql-2-prompts-rank-8: {<<: *sql, prompts_per_step: 2, lora_rank: 8, learning_rate: 6e-5}

  efficiency: &efficiency {<<: *sql, steps: 30, learning_rate: 4e-5, reward: {questions: slow, cost: relative}}
  efficiency-control: {<<: *efficiency, reward: {questions: slow, steps_per_unit: 1000000000}}  # t is 0 for all

  tickets: &tickets
    task: json
    steps: 50
    prompts_per_step: 8
    token_budget: 1400
    lora_rank: 32
    learning_rate: 6e-5
    schedule: linear
    skip_flat_groups: true
  tickets-temperature-1.8: {<<: *tickets, temperature: 1.8}
  tickets-16-prompts-rate-2e-5: {<<: *tickets, prompts_per_step: 16, learning_rate: 2e-5}
  tickets-beta-0.3: {<<: *tickets, precision: fp32, beta: 0.3}
  tickets-groups-of-32: {<<: *tickets, precision: fp32, rollouts_per_prompt: 32, beta: 0.1}
  tickets-warm: {<<: *tickets, warm_start: 60, steps: 0}

  # In a folder spider/, as docs/results.md describes.
  spider: &spider
    <<: *sql
    data: spider/train_spider.json
    db: spider/database
    max_prompt_tokens: 400
    learning_rate: 4e-5
    reward: {design: partial, cost: relative}
  spider-warm: {<<: *spider, warm_start: 80, warm_learning_rate: 2e-4, steps: 0}
