reduce_dtype: bf16
exchange_dtype: fp8
