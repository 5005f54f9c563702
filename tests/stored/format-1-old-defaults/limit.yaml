input: {uri: 'memory://old/rows.jsonl'}
model: {uri: 'memory://old/model'}
output: {uri: 'memory://old/limit'}
