# Do unanswerable twins close the gap between answerable and unanswerable questions?
# out/twins is the multi-image flow's output for the questions in data/mantis.json.
train:
  model: Qwen/Qwen3-VL-4B-Instruct
  max_length: 9216
  mixture: [{source: data/mantis.json}]
variants:
  with-twins:
    mixture: [{source: out/twins}]
seeds: [0, 1, 2]
evaluate:
  benchmarks: [{source: data/MuirBench}]
