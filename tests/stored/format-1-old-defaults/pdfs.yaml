input: {uri: 'memory://old/mixed', format: documents}
model: {uri: sentence-transformers/all-MiniLM-L6-v2}
prompt: {column: text}
task: {kind: embed, dimensions: 8}
output: {uri: 'memory://old/pdfs'}
