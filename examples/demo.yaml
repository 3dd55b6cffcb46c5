# What `jori demo` runs. From a checkout, this is the same:
#   jori run pipeline --source examples --output jori-demo --config examples/demo.yaml
curate:
  clean: {source: parcels/train.jsonl}
  interleaved: {source: interleaved}
train:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  mixture: [{source: clean}]
  steps: 24
  max_length: 160            # one label and its three questions per pack
  packs_a_step: 1
  lora.rank: 16
  freeze: [vision, projector]
  images.max_pixels: 262144  # one tile per image
  optimiser.learning_rate: 1.0e-3
  held_out.share: 0          # parcels/test.jsonl is the held-out set
evaluate_base_model: true
evaluate:
  benchmarks: [{source: examples/parcels/test.jsonl, name: parcels}]
  max_tokens: 12
