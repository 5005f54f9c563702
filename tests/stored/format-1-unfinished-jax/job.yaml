input: {uri: rows.jsonl}
model: {uri: EleutherAI/pythia-70m}
sampling: {max_new_tokens: 2}
hardware: {backend: jax, prefix_sharing: false, cache_memory: 8MiB, max_batch_rows: 2}
output: {uri: table, rows_per_part: 2}
