reduce_dtype: bf16
exchange_dtype: bf16
