tokenizer: null
