input: {uri: 'memory://old/rows.jsonl', limit: 3}
model: {uri: 'memory://old/model'}
prompt: {chat: false}
output: {uri: 'memory://old/plain'}
