fsdp: true
