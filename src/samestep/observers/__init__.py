"""What a run does that its claim to equal bits cannot cover, noticed while it trains. No source is read."""
