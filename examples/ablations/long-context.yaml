# The second stage: 32K or 64K tokens, with whole PDFs to short data 5:5 or 3:7. The 64K runs get half the steps.
train:
  model: out/first-stage
  parallel: {sequence: 4}
grid:
  max_length: {"32K": 32768, "64K": 65536}
  mixture:
    "5:5": [{source: out/pdf, context: document, share: 5}, {source: data/instructions.json, share: 5}]
    "3:7": [{source: out/pdf, context: document, share: 3}, {source: data/instructions.json, share: 7}]
evaluate:
  benchmarks: [{source: out/benchmark}, {source: data/MMLongBench-Doc}, {source: data/korean-choice.jsonl}]
