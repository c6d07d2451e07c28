"""The `finetune` recipe: a transformers model, sparse or upcycled, on the user's text."""
