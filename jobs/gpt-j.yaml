# GPT-J 6B with nucleus sampling, split over eight devices. It downloads 24 GB.
# model.uri may also be a mesh-transformer-jax slim checkpoint, with model.tokenizer: openai-community/gpt2.
input:
  uri: data/questions.jsonl
  id_column: id
prompt:
  template: "Q: {{ question }}\nA:"
model:
  uri: EleutherAI/gpt-j-6b
  dtype: bfloat16
sampling:
  max_new_tokens: 128
  temperature: {min: 0.6, max: 1.2}
  top_p: 0.9
  filter_before_temperature: true
  stop: ["\nQ:"]
hardware:
  backend: jax
  tensor_parallel: 8
output:
  uri: out/gpt-j
