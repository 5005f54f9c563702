# Asks a vision-language model about pictures. One that several rows name is encoded once.
input:
  uri: data/pictures.jsonl
prompt:
  column: question
  image_column: picture
model:
  uri: HuggingFaceTB/SmolVLM-256M-Instruct
sampling:
  max_new_tokens: 32
output:
  uri: out/pictures
