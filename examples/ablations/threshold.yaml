# How long must a caption be? Run it from the checkout, with --source examples/captions.jsonl. It needs no GPU.
curate:
  clean: {}
grid:
  curate.clean.settings.text.min_answer_chars: [1, 40, 65]
train:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  steps: 4
  max_length: 256
  packs_a_step: 1
  freeze: [vision]
  images.max_pixels: 262144
  held_out.share: 0
seeds: [0, 1, 2]
evaluate:
  benchmarks: [{source: examples/questions.jsonl}]
  max_tokens: 8
