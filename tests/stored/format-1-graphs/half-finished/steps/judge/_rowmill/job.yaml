# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://old/steps/kept
  id_column:
  - id
prompt:
  column: sentence
model:
  uri: memory://old/model
  dtype: float32
task:
  kind: choose
  choices:
  - mill
  - river
metrics:
- kind: accuracy
  target: gold
output:
  uri: ..
  rows_per_part: 2
  prefix: judge_
