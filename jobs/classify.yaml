# The sentiment of each passage.
input:
  uri: data/last-words.jsonl
model:
  uri: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task:
  kind: classify
output:
  uri: out/classify
