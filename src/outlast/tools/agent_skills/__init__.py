"""Agent Skills: directories with a `SKILL.md`, which the model loads when it needs them."""
