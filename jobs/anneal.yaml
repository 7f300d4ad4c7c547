# distpack pack --config jobs/anneal.yaml -o out/anneal
# Continues jobs/pretrain.yaml with longer rows and with chats. The cache has the other sources.
after: out/pretrain
sources:
  - {name: web, path: jobs/sample/text, weight: 0.8}
  - {name: code, path: jobs/sample/code, weight: 0.2, input_format: text, fim_rate: 0.5}
  - {name: chats, path: jobs/sample/chats.jsonl, epochs: 1, task: chat}
chat_template: jobs/sample/chatml.jinja
seq_len: 512
token_budget: 1300
cache: out/cache
