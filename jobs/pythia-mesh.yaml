# Two replicas of Pythia, each split over two devices. On a CPU the four devices are virtual.
input:
  uri: data/questions.jsonl
prompt:
  template: "Q: {{ question }}\nA:"
model:
  uri: EleutherAI/pythia-70m
sampling:
  max_new_tokens: 32
hardware:
  backend: jax
  data_parallel: 2
  tensor_parallel: 2
output:
  uri: out/pythia-mesh
