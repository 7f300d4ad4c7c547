# distpack pack --config jobs/chat.yaml -o out/chat
inputs: jobs/sample/chats.jsonl
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
task: chat
seq_len: 160
validation: 0.4
