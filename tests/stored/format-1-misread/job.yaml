input: {uri: "memory://rows.jsonl"}
model: {uri: EleutherAI/pythia-70m, tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_new_tokens: 3, ignore_eos: true}
output: {uri: table, rows_per_part: 2}
