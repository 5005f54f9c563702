input: {uri: 'memory://old/rows.jsonl'}
model: {uri: 'memory://old/model'}
task:
  kind: choose
  choices: ['yes', 'no']
metrics:
- {kind: accuracy, target: truth}
output: {uri: 'memory://old/targets'}
