# How often a model makes the right call. The questions and their calls are model-labelled; five need no call.
input:
  uri: data/tool-questions.jsonl
prompt:
  column: question
  tools: data/tools.yaml
model:
  uri: ibm-granite/granite-4.0-350m
metrics:
  - {kind: tool_accuracy, target: calls}
output:
  uri: out/tool-calls
