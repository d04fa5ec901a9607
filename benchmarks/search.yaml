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
