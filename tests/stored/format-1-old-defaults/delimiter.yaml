input: {uri: 'memory://old/rows.jsonl'}
model: {uri: 'memory://old/model'}
task:
  kind: choose
  choices: ['yes', 'no']
metrics:
- {kind: accuracy, target: truth}
prompt: {chat: true}
output: {uri: 'memory://old/delimiter'}
