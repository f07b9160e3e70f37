"""Code mode's programs: workflows whose function executes a model's Python."""
