# Are the samples on which both verifiers agree on another place worth keeping?
# out/gui-with-b is the gui flow's output with cross_check.keep_b=true.
train:
  model: Qwen/Qwen3-VL-4B-Instruct
  max_length: 9216
  mixture: [{source: out/gui}]
variants:
  keep-b:
    mixture: [{source: out/gui-with-b}]
seeds: [0, 1, 2]
evaluate:
  benchmarks: [{source: data/ScreenSpot-v2}, {source: data/ScreenSpot-Pro}, {source: data/OSWorld-G}]
