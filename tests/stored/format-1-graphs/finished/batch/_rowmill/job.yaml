# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://old/requests.jsonl
  format: openai_batch
  id_column:
  - custom_id
model:
  uri: memory://old/model
  dtype: float32
output:
  uri: ..
  rows_per_part: 64
task:
  kind: generate
