# With and without the pdf flow's questions. Make out/pdf with exclude.benchmarks=out/benchmark.
train:
  model: Qwen/Qwen3-VL-4B-Instruct
  max_length: 9216
  mixture: [{source: data/instructions.json}]
variants:
  with-pdf:
    mixture: [{source: out/pdf, share: 3}, {source: data/instructions.json, share: 7}]
evaluate:
  benchmarks: [{source: out/benchmark}, {source: data/MMLongBench-Doc}, {source: data/SlideVQA}]
