input: {uri: 'memory://old/rows.jsonl', id_column: id}
model: {uri: 'memory://old/model'}
output: {uri: 'memory://old/matrix', rows_per_part: 2}
sampling: {max_new_tokens: 4, temperature: 0.8}
metrics: [{kind: mean, column: out_logprob}]
matrix:
  sampling.seed: [1, 2]
