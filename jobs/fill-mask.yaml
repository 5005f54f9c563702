# The three likeliest last words of each passage.
input:
  uri: data/last-words.jsonl
prompt:
  template: "{{ text.rsplit(' ', 1)[0] }} [MASK]."
model:
  uri: distilbert/distilbert-base-uncased
task:
  kind: fill_mask
  top_n: 3
output:
  uri: out/fill-mask
