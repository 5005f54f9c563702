input: {uri: 'memory://old/rows.jsonl', id_column: id}
model: {uri: 'memory://old/model'}
output: {uri: 'memory://old/steps', rows_per_part: 2}
steps:
  draft:
    sampling: {max_new_tokens: 4, temperature: 0.8}
  tidy:
    python: memory://old/tidy.py:tidy
    id_column: id
  kept:
    sql: select id, gold, sentence from tidy where id <> 'b' order by id
    id_column: id
  judge:
    prompt: {column: sentence}
    task: {kind: choose, choices: [mill, river]}
    metrics: [{kind: accuracy, target: gold}]
