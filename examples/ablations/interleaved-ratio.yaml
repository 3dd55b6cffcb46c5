# How much of the mixture should be interleaved documents?
train:
  model: Qwen/Qwen3-VL-4B-Instruct
  max_length: 9216
grid:
  mixture:
    "none": [{source: data/instructions.json}]
    "10%": [{source: out/interleaved, share: 1}, {source: data/instructions.json, share: 9}]
    "30%": [{source: out/interleaved, share: 3}, {source: data/instructions.json, share: 7}]
    "50%": [{source: out/interleaved, share: 5}, {source: data/instructions.json, share: 5}]
evaluate:
  benchmarks: [{source: data/korean-choice.jsonl}, {source: data/MuirBench}]
