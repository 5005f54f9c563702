# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://old/rows.jsonl
  limit: 4
prompt:
  chat: false
model:
  uri: memory://old/model
  dtype: bfloat16
sampling:
  max_new_tokens: 8
output:
  uri: ..
  rows_per_part: 2
task:
  kind: generate
