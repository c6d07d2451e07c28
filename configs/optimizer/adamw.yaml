name: AdamW
