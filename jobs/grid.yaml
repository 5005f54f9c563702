# Two models by two prompts. out/grid/results.parquet has the table, and the report has the paired differences.
input:
  uri: data/quiz.jsonl
prompt:
  template: "{{ params.lead }}{{ question }}\nAnswer:"
task:
  kind: choose
  choices_column: options
metrics:
  - {kind: accuracy, target: answer}
  - {kind: accuracy, target: answer, length_normalize: true}
matrix:
  model.uri: [HuggingFaceTB/SmolLM2-135M-Instruct, EleutherAI/pythia-70m]
  params.lead: ["Question: ", "Here is a quiz. "]
output:
  uri: out/grid
