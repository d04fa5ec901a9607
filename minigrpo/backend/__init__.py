"""What the algorithm runs on: Hugging Face folders, the tokenizer, the optimiser, devices and processes."""
