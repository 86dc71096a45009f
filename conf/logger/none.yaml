name: none # metrics.jsonl is written all the same
