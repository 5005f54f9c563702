input: {uri: 'memory://old/rows.jsonl', limit: 4}
model: {uri: 'memory://old/model', quantize: int8}
prompt: {chat: false}
sampling: {max_new_tokens: 8}
output: {uri: 'memory://old/int8', rows_per_part: 2}
