input: {uri: rows.jsonl}
model: {uri: EleutherAI/pythia-70m}
sampling: {max_new_tokens: 2}
hardware: {batching: left_pad}
output: {uri: table, rows_per_part: 2}
