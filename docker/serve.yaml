# Workers see no folder of this machine, so every source and output is in the bucket.
deployments:
  example:
    flow: interleaved
    source: s3://jori/examples/interleaved
    output: s3://jori/output/example
