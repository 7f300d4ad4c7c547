import multiprocessing

import pytest
from support.chats import build_chat, build_chat_tokenizer
from support.jobs import run_job
from support.texts import generate_documents, write_jsonl

# Otherwise every DataLoader worker imports torch and transformers again.
multiprocessing.set_forkserver_preload(["distpack.loading.packed_trainer"])


@pytest.fixture(scope="session")
def packed(tmp_path_factory, tokenizer):
    """Small outputs by name: text with a replay source, chat, both preference layouts, and BERT."""
    directory, texts = (
        tmp_path_factory.mktemp("packed"),
        generate_documents(300, seed=3, mean_words=6),
    )
    main_path = write_jsonl(directory / "main.jsonl", texts)
    replay_path = write_jsonl(directory / "replay.jsonl", texts[:60])
    sources = [
        {"name": "main", "path": main_path},
        {"name": "old", "path": replay_path, "replay": True},
    ]
    settings = {"seq_len": 64, "shard_tokens": 1000, "validation": 0.1}
    run_job("pack", None, directory / "text", sources=sources, tokenizer=tokenizer, **settings)
    run_job("run", main_path, directory / "bert", model="wordpiece", vocab_size=500, **settings)
    build_chat_tokenizer(tokenizer, "phi3", directory / "tokenizer")
    settings = {"tokenizer": directory / "tokenizer", "seq_len": 200, "validation": 0.2}
    settings["overflow"] = "drop"
    chats = [{"messages": build_chat(*texts[i : i + 4])} for i in range(0, 160, 4)]
    chat_path = write_jsonl(directory / "chats.jsonl", chats)
    run_job("pack", chat_path, directory / "chat", task="chat", **settings)
    records = [{"prompt": texts[i], "answers": texts[i + 1 : i + 3 + i % 2]} for i in range(60)]
    records_path = write_jsonl(directory / "preferences.jsonl", records)
    for layout in ("shared", "duplicated"):
        run_job(
            "pack", records_path, directory / layout, task="preference", layout=layout, **settings
        )
    return directory
