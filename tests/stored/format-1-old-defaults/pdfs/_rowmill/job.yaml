# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
input:
  uri:
  - memory://old/mixed
  format: documents
prompt:
  column: text
model:
  uri: sentence-transformers/all-MiniLM-L6-v2
  revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
  dtype: float32
task:
  kind: embed
  dimensions: 8
output:
  uri: ..
  rows_per_part: 64
