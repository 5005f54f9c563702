input: {uri: 'memory://old/requests.jsonl', format: openai_batch}
model: {uri: 'memory://old/model'}
output: {uri: 'memory://old/batch'}
