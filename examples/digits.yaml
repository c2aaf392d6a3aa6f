# A training config as Composer users write them. load_recipe reads only its `algorithms` block.
seed: 17
max_duration: 2ep
batch_size: 32
learning_rate: 0.005

algorithms:
  low_precision_norm:
    groupnorm: true
    layernorm: true
    backend: triton  # never falls back: without a GPU, the kernels are interpreted
