"""Skills: folders with a SKILL.md, from packs, people and learning."""
