# Picks the likeliest of four answers, after two examples from the same subject.
input:
  uri: data/quiz.jsonl
prompt:
  template: "Questions about {{ subject }}.\n\n{{ examples }}Question: {{ question }}\nAnswer:"
  examples:
    uri: data/quiz-examples.jsonl
    count: 2
    template: "Question: {{ question }}\nAnswer: {{ options[answer] }}"
    match_column: subject
model:
  uri: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  kind: choose
  choices_column: options
metrics:
  - {kind: accuracy, target: answer, by: subject}
output:
  uri: out/multiple-choice
