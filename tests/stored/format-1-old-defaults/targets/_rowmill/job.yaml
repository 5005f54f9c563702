# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://old/rows.jsonl
model:
  uri: memory://old/model
  dtype: float32
task:
  kind: choose
  choices:
  - 'yes'
  - 'no'
metrics:
- kind: accuracy
  target: truth
output:
  uri: ..
  rows_per_part: 64
