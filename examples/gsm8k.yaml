# GSM8K (Cobbe et al., 2021; MIT), in a folder gsm8k/ with train.jsonl and test.jsonl as they are published.
data: gsm8k/train.jsonl
eval_data: gsm8k/test.jsonl
columns: {prompt: question}
system: Solve the problem in a few short steps, and end with the final number.
reward: {functions: [examples/gsm8k.py:right], correct: right}
max_new_tokens: 256
