"""`moe export`: an `lm` run or an upcycled model, as a stock transformers model."""
