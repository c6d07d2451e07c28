device: xpu
precision: bf16-mixed
