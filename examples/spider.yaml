# Spider, in a folder spider/ with train_spider.json and database/. A tenth of the rows is held out for validation.
task: sql
data: spider/train_spider.json
db: spider/database
max_prompt_tokens: 400  # the largest schemas would take most of the time
prompts_per_step: 8
skip_flat_groups: true
precision: bf16
learning_rate: 1.5e-6
