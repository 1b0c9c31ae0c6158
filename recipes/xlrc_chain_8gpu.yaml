description: "The default chain with batches for eight GPUs. Not tuned"
extends: xlrc_chain.yaml

settings: {learning_rate: 5.0e-5, per_device_train_batch_size: 8}

stages:
  - {name: squad, batch_size: 96}
  - {name: drcd, batch_size: 64}
  - {name: cmrc, batch_size: 64}
