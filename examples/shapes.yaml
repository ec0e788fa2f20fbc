# Linear layers of two language models, from decode to prefill. The format is in docs/shapes.md.
# No dtype is named, so --dtype applies: fp16 unless you give another.
shapes:
  # Llama 3 8B on one device. count is calls per forward pass, one for each of its 32 layers.
  - {name: llama3-8b.qkv, m: [1, 16, 256], n: 6144, k: 4096, count: 32}
  - {name: llama3-8b.o, m: [16, 128, 1024], n: 4096, k: 4096, count: 32}

  # Qwen3 32B, as one of eight tensor-parallel ranks sees it.
  - {name: qwen3-32b.tp8.qkv, m: [8, 2048], n: 1280, k: 5120, count: 64}
  - {name: qwen3-32b.tp8.gate_up, m: [32, 512], n: 6400, k: 5120, count: 64}
  - {name: qwen3-32b.tp8.down, m: [64, 2048], n: 5120, k: 3200, count: 64}
