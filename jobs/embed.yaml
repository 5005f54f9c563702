# A vector for each question, with the model's own pooling and normalisation.
input:
  uri: data/questions.jsonl
prompt:
  column: question
model:
  uri: sentence-transformers/all-MiniLM-L6-v2
task:
  kind: embed
output:
  uri: out/embed
