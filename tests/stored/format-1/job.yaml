input: {uri: rows.jsonl, id_column: id}
prompt: {template: "{{ start }}"}
model: {uri: EleutherAI/pythia-70m}
sampling: {max_new_tokens: 4, temperature: 0.5, n: 2}
metrics: [{kind: exact_match, target: start}]
errors: {max_fraction: 0.5}
output: {uri: table, rows_per_part: 2}
