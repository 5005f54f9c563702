# Searches a folder of PDFs, text files and recordings: cuts them into pieces, finds the best ten for each question, and
# has a second model put those in order. Recordings need the extra `audio`. A later run computes only what has changed.
input:
  uri: data/notes
model:
  uri: sentence-transformers/all-MiniLM-L6-v2
task:
  kind: embed
output:
  uri: out/documents
steps:
  written:
    input:
      format: documents
      id_column: [path, page]
      # A page without text is an error, since it may be a scan. To leave blank pages out:
      # where: text is not null
      chunk: {column: text, tokens: 128, overlap: 16}
    prompt: {column: text}
  heard:
    from: input
    input: {format: audio, id_column: audio}
    model: {uri: openai/whisper-base}
    task: {kind: transcribe}
  passages: # Half a minute each.
    sql: |
      select path, min(segment.start) as start, string_agg(segment.text, ' ' order by segment.start) as text
      from (select path, unnest(heard_segments) as segment from heard where heard_error is null)
      group by path, floor(segment.start / 30) order by all
    id_column: [path, start]
  spoken:
    input:
      chunk: {column: text, tokens: 128, overlap: 16}
    prompt: {column: text}
  pieces:
    sql: |
      select path, page, text, written_embedding as embedding, written_error from written
      union all by name
      select path, start, text, spoken_embedding as embedding, spoken_error from spoken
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
        top_path as path, top_page as page, top_start as start, top_text as text,
        rerank_score as score, id, rerank_error
      from rerank order by top_row, rank
    id_column: [id, rank]
