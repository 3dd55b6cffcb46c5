# From the checkout: jori serve --config examples/serve.yaml
plugins: [plugins/captioning.py]
deployments:
  blogs:
    flow: interleaved
    source: examples/interleaved
    output: out/blogs
    settings:
      language.min_score: 0.8
      quality: {min_words: 30}
    cron: "0 3 * * mon"
    timezone: Asia/Seoul
