# Searches a folder of PDFs and text files: cuts them into pieces, finds the best ten for each question, and has a
# second model put those in order. After an edit, only the pieces and pairs that changed are computed.
input:
  uri: data/notes
  format: documents
  id_column: [path, page]
  chunk: {column: text, tokens: 128, overlap: 16}
model:
  uri: sentence-transformers/all-MiniLM-L6-v2
task:
  kind: embed
output:
  uri: out/documents
steps:
  pieces:
    prompt: {column: text}
  asked:
    input: {uri: data/searches.jsonl, id_column: id}
    prompt: {column: question}
  top:
    nearest: {queries: asked, corpus: pieces, k: 10}
  rerank:
    model: {uri: cross-encoder/ms-marco-MiniLM-L6-v2}
    prompt: {column: question}
    task: {kind: classify, pair_column: top_text}
  results:
    sql: |
      select question, row_number() over (partition by top_row order by rerank_score desc, top_rank) as rank,
        top_path as path, top_page as page, top_text as text, rerank_score as score, id, rerank_error
      from rerank order by top_row, rank
    id_column: [id, rank]
