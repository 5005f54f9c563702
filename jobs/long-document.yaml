# Perplexity of documents of any length. With xl_memory=null, they are scored in rolling windows instead.
input:
  uri: data/documents.jsonl
prompt:
  column: text
model:
  uri: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  kind: score
xl_memory: {segment_length: 64, memory_length: 128, sinks: 4}
metrics:
  - {kind: perplexity, per: token}
  - {kind: perplexity, per: word}
  - {kind: perplexity, per: byte}
output:
  uri: out/long-document
