# Word problems in GSM8K's form, with four samples of each.
input:
  uri: data/sums.jsonl
prompt:
  template: "Question: {{ question }}\nAnswer:"
  chat: false
  examples:
    uri: data/sums-examples.jsonl
    count: 3
    template: "Question: {{ question }}\nAnswer: {{ answer }}"
model:
  uri: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  n: 4
  temperature: 0.7
  stop: ["Question:"]
metrics:
  - &number {kind: exact_match, target: answer, regex: '#### (-?[\d,.]*\d)', ignore: ","}
  - {<<: *number, kind: pass_at_k, k: 4}
  - {<<: *number, kind: majority_vote}
output:
  uri: out/few-shot-maths
