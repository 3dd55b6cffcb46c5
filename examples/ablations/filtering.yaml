# What does filtering the web documents gain? Both are outputs of the interleaved flow on one crawl:
# out/unfiltered was made with --config examples/ablations/settings/no-filters.yaml.
train:
  model: Qwen/Qwen3-VL-4B-Instruct
  max_length: 9216
variants:
  before:
    mixture: [{source: out/unfiltered, share: 3}, {source: data/instructions.json, share: 7}]
  after:
    mixture: [{source: out/interleaved, share: 3}, {source: data/instructions.json, share: 7}]
seeds: [0, 1, 2]
evaluate:
  benchmarks: [{source: data/korean-choice.jsonl}, {source: data/MuirBench}]
