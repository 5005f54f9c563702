# LAMBADA's protocol: does the model predict the last word of each passage?
input:
  uri: data/last-words.jsonl
prompt:
  template: "{{ text.split(' ')[:-1] | join(' ') }}"
model:
  uri: openai-community/gpt2
task:
  kind: score
  continuation: " {{ text.split(' ')[-1] }}"
metrics:
  - {kind: accuracy}
  - {kind: perplexity, per: row}
output:
  uri: out/last-word
