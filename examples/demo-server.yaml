# The steps that `jori demo` adds to demo.yaml when it is given a model server.
curate:
  pdf: {source: pdf, settings: {edu.min_score: 0}}
  benchmark: {source: benchmark}
  gui: {source: gui}
  multi-image: {source: multi-image.jsonl, settings: {share: 1}}
  reasoning: {source: reasoning.jsonl}
