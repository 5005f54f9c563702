input: {uri: "memory://rows.jsonl", id_column: id}
model: {uri: EleutherAI/pythia-70m}
output: {uri: "memory://table", rows_per_part: 2}
matrix:
  model.quantize: [null, int8]
steps:
  draft:
    prompt: {template: "{{ start }}"}
    sampling: {max_new_tokens: 4, temperature: 0.5}
  kept:
    sql: select id, start || draft_text as sentence from draft order by id
    id_column: id
  judge:
    prompt: {template: "{{ sentence }}. True?"}
    task: {kind: choose, choices: [" Yes", " No"]}
