input: {uri: 'memory://old/replies.jsonl'}
model: {uri: their-model}
hardware:
  backend: server
  server:
    urls: ['${oc.env:SERVER}']
output: {uri: 'memory://old/server'}
