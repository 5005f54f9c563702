# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://rows.jsonl
  id_column:
  - id
prompt:
  template: '{{ start }}'
model:
  uri: EleutherAI/pythia-70m
  revision: a39f36b100fe8a5377810d56c3f4789b9c53ac42
  dtype: float32
sampling:
  max_new_tokens: 4
  temperature: 0.5
output:
  uri: ..
  rows_per_part: 2
  prefix: draft_
task:
  kind: generate
