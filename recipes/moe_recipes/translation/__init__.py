"""The `translation` recipe: parallel text, SentencePiece, the stock fairseq commands, BLEU."""
