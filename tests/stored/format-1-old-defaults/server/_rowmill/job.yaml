# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://old/replies.jsonl
model:
  uri: their-model
hardware:
  backend: server
  server:
    urls:
    - ${oc.env:SERVER}
output:
  uri: ..
  rows_per_part: 64
task:
  kind: generate
