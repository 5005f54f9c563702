# A vector replaces a token's embedding. Pythia was not trained for that, so this shows only the mechanics.
input:
  uri: data/questions.jsonl
prompt:
  template: "<|padding|>{{ question }}"
model:
  uri: EleutherAI/pythia-70m
conditioning:
  placeholder: "<|padding|>"
  vector: 蘀跰丽欀七跀欭檞縗倆荕冫一一㴂 # encode_vector([1, -1] * 256)
sampling:
  max_new_tokens: 16
output:
  uri: out/conditioning
