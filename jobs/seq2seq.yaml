# Translates with an encoder-decoder model.
input:
  uri: data/questions.jsonl
prompt:
  template: "Translate to German: {{ question }}"
model:
  uri: google/flan-t5-small
sampling:
  max_new_tokens: 32
output:
  uri: out/seq2seq
