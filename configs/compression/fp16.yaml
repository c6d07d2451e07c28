reduce_dtype: fp16
