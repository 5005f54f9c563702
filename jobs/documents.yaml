# Cuts each text file of a folder into pieces, and embeds them. After an edit, only changed pieces are computed.
input:
  uri: data/notes
  format: documents
  id_column: path
  chunk: {column: text, tokens: 128, overlap: 16}
prompt:
  column: text
model:
  uri: sentence-transformers/all-MiniLM-L6-v2
task:
  kind: embed
output:
  uri: out/documents
