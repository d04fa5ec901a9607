# Spider, in a folder spider/ with train_spider.json and database/. A tenth of the databases is held out for validation.
task: sql
data: spider/train_spider.json
db: spider/database
max_prompt_tokens: 400  # the largest schemas would take most of the time
warm_start: 80
warm_learning_rate: 2e-4
steps: 60
token_budget: 1600  # so that a long schema is not computed again for every few completions
reward: {design: partial}
eval_examples: 128
eval_every: 25
# The results on Spider were measured with these, and with a query's cost compared with the reference's alone, not with
# its siblings'. The task's own recipe has not been tried on it.
update_rule: adamw
learning_rate: 4e-5
warmup_steps: 5
kl: sampled
beta: 0.04
