# Writes chats of two turns, in which the model also plays the user. Paths are relative to this file.
# For TRL's SFTTrainer: rowmill export out/chats chats.jsonl
input:
  uri: data/questions.jsonl
  id_column: id
  limit: 16
model:
  uri: HuggingFaceTB/SmolLM2-360M-Instruct
output:
  uri: out/chats
steps:
  talk:
    prompt:
      system: Answer in one or two plain sentences.
      column: question
    episode:
      user:
        system: You are a student of {{ topic }}. Never explain anything. Reply only with one short follow-up question.
        turns: 1
    sampling: {temperature: 0.7, max_new_tokens: 192}
  chats:
    sql: select id, talk_messages as messages from talk where talk_finish_reason = 'eos' and talk_error is null
