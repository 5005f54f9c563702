# Evaluates a model as an agent: each request takes two tool calls, and the environment judges the outcome.
# Paths are relative to this file. The requests are made up from nine patterns.
input:
  uri: data/shop-requests.jsonl
  id_column: id
model:
  uri: ibm-granite/granite-4.0-350m
prompt:
  system: You work at the order desk of a flour mill. First call find_order, then make the change with another tool.
  column: request
episode:
  environment: data/shop.py:Shop
  max_turns: 6
sampling:
  max_new_tokens: 128
metrics:
  - {name: solved, kind: mean, column: out_reward, by: field}
  - {name: turns, kind: mean, column: out_turns}
output:
  uri: out/agent
