# distpack run --config jobs/multilingual.yaml -o out/multilingual
sources:
  - {name: english, path: jobs/sample/text/english.jsonl, weight: 0.6}
  - {name: other, path: jobs/sample/text/other.jsonl, weight: 0.4}
vocab_size: 640
format: megatron
validation: 0.1
