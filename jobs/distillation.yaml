# A teacher's answers, with its 20 likeliest tokens at each step. To have another model score the same tokens:
#   rowmill run jobs/distillation.yaml input.uri=jobs/out/distillation model.uri=OTHER output.uri=scored \
#     output.prefix=other_ task.kind=score task.continuation_tokens_column=out_token_ids sampling.max_new_tokens=null
input:
  uri: data/questions.jsonl
prompt:
  column: question
model:
  uri: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  max_new_tokens: 64
  logprobs: true
  top_logprobs: 20
output:
  uri: out/distillation
