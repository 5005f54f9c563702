# Grades only what follows a thought. The model has 256 tokens to think, and must then give a number.
input:
  uri: data/sums.jsonl
prompt:
  template: "{{ question }} Answer with the number alone."
model:
  uri: Qwen/Qwen3-0.6B
sampling:
  reasoning: {budget: 256}
  regex: '[0-9]{1,6}'
metrics:
  - {kind: exact_match, target: answer, target_regex: '(\d+)\D*$'}
output:
  uri: out/reasoning
