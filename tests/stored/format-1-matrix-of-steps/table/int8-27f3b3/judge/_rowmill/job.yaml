# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://table/int8-27f3b3/kept
  id_column:
  - id
prompt:
  template: '{{ sentence }}. True?'
model:
  uri: EleutherAI/pythia-70m
  quantize: int8
  revision: a39f36b100fe8a5377810d56c3f4789b9c53ac42
  dtype: float32
task:
  kind: choose
  choices:
  - ' Yes'
  - ' No'
output:
  uri: ..
  rows_per_part: 2
  prefix: judge_
