# distpack pack --config jobs/preference.yaml -o out/preference
inputs: jobs/sample/preferences.jsonl
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
task: preference
seq_len: 160
