tokenizer: openai-community/gpt2
