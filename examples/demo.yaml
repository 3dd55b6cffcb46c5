# What `jori demo` runs: jori run pipeline --source examples --output jori-demo --config examples/demo.yaml
# Every role is SmolVLM-256M, with replies kept short for a CPU. It is too weak to make good data.
models:
  default: {url: embedded}
  second: {url: embedded}
curate:
  clean: {source: captions.jsonl}
  interleaved: {source: interleaved}
  benchmark:
    source: benchmark
    settings:
      models: {verifier: {url: embedded}, attempts: 1}
      render.longest_side: 512
      markdown.max_tokens: 200
      questions.max_tokens: 150
      items.types: [specific_text]
  pdf:
    source: pdf
    settings:
      models: {verifier: {url: embedded}, attempts: 1}
      render.longest_side: 512
      markdown.max_tokens: 200
      questions.max_tokens: 150
      edu.min_score: 0
  gui:
    source: gui
    settings: {models.attempts: 1}
  multi-image:
    source: multi-image.jsonl
    settings: {share: 1}
  reasoning:
    source: reasoning.jsonl
    settings:
      models.attempts: 1
      questions: {per_object: 1, max_tokens: 120}
      dedup.max_similarity: null
      rollouts: {count: 2, max_tokens: 80}
      traces: {per_problem: 1, max_tokens: 80}
      measures.images: 0
train:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  steps: 6
  max_length: 512
  packs_a_step: 1
  freeze: [vision]
  images.max_pixels: 262144
  optimiser.learning_rate: 5.0e-5
  held_out: {share: 0.25, packs: 2}
