# distpack run --config jobs/pretrain.yaml -o out/pretrain
# Trains the tokenizer, and packs the first phase. jobs/anneal.yaml continues it.
sources:
  - {name: web, path: jobs/sample/text, weight: 0.8}
  - {name: code, path: jobs/sample/code, weight: 0.2, input_format: text, fim_rate: 0.5}
vocab_size: 640
special_tokens: [<|endoftext|>, <|im_start|>, <|im_end|>]
seq_len: 128
token_budget: 1000
validation: 60
cache: out/cache
