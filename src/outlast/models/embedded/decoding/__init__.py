"""The decoding pipeline of every embedded model: prompts, grammars and decisions."""
