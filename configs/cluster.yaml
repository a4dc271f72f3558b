# Four machines of eight GPUs in a Ray cluster. Start the server on one of its nodes.
ray:
  address: auto
# Every node has this folder at the same path.
storage_path: /mnt/shared/arbor
# On the server's own disk.
database_path: /var/lib/arbor/arbor.db
inference:
  engine: sglang
  workers: 8
  tensor_parallel: 2
training:
  processes: 16
  machines: 2
  fsdp: true
  defaults:
    lora: true
    learning_rate: 5e-5
