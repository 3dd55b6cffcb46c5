# SFT on the reasoning flow's traces, against SFT and then DPO on its pairs, at the same tokens in all.
train:
  model: Qwen/Qwen2.5-VL-7B-Instruct
  max_length: 8192
  freeze: [vision, projector]
  mixture: [{source: out/reasoning}]
  dpo: {beta: 0.2, sft_weight: 1}
variants:
  sft: {}
  sft-then-dpo:
    stages: [{method: sft, steps: 750}, {method: dpo, steps: 250, learning_rate: 1.0e-6}]
evaluate:
  max_tokens: 4096
  benchmarks: [{source: data/MMMU-Pro}]
