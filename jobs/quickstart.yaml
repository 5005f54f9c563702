# Answers each question of a JSONL file with a small chat model. Paths are relative to this file.
input:
  uri: data/questions.jsonl
  id_column: id
prompt:
  system: You are a patient teacher. Answer in two or three plain sentences.
  template: "{{ question }}"
model:
  uri: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  max_new_tokens: 128
  repetition_penalty: 1.1
output:
  uri: out/quickstart
