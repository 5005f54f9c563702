input: {uri: 'memory://old/rows.jsonl'}
model: {uri: 'memory://old/model', tokenizer: 'memory://old/thinking'}
output: {uri: 'memory://old/thoughts'}
