# Each line brings its own prompt and parameters. Afterwards: rowmill export jobs/out/openai-batch replies.jsonl
input:
  uri: data/requests.jsonl
  format: openai_batch
model:
  uri: HuggingFaceTB/SmolLM2-135M-Instruct
output:
  uri: out/openai-batch
