# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://old/rows.jsonl
  id_column:
  - id
model:
  uri: memory://old/model
  dtype: float32
sampling:
  max_new_tokens: 4
  temperature: 0.8
  n: 2
metrics:
- kind: mean
  column: out_logprob
output:
  uri: ..
  rows_per_part: 2
task:
  kind: generate
