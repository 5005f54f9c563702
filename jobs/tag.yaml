# Finds the people, places and organisations in each text, with their offsets.
input:
  uri: data/questions.jsonl
prompt:
  column: question
model:
  uri: dslim/bert-base-NER
task:
  kind: tag
output:
  uri: out/tag
