reduce_dtype: null  # Of gradients on the wire.
exchange_dtype: null  # Of tokens on the wire.
