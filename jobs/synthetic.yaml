# Drafts four answers to each question, has the model judge them, and keeps the best. Paths are relative to this file.
# Change the judge's prompt and run it again with --overwrite: no draft is computed twice.
input:
  uri: data/questions.jsonl
  id_column: id
  limit: 16
model:
  uri: HuggingFaceTB/SmolLM2-135M-Instruct
output:
  uri: out/synthetic
steps:
  draft:
    prompt:
      system: Answer in one or two plain sentences.
      column: question
    sampling: {n: 4, temperature: 0.8, max_new_tokens: 96}
  judge:
    input:
      where: draft_finish_reason = 'eos'
    prompt:
      template: "Question: {{ question }}\nAnswer: {{ draft_text }}\nIs that answer right?"
    task: {kind: choose, choices: ["yes", "no"]}
  best:
    sql: |
      select id, question, arg_max(draft_text, judge_choice_probabilities[1]) as answer
      from judge group by all order by id
