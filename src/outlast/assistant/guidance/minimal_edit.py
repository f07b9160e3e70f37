"""The arguments of the `edit_file` call that turns one version of a file into another."""

from outlast.core.messages import Json


def build_minimal_edit(path: str, before: str, after: str) -> Json | None:
    """Return the smallest whole-line edit from `before` to `after`, or None for no real change.

    Unlike a write, an edit preserves line endings, and fails if those lines were changed
    concurrently.
    """
    old_lines = before.split("\n")
    new_lines = after.removesuffix("\n").split("\n")
    if _normalize_lines(new_lines) in ([], _normalize_lines(old_lines)):
        return None

    def is_unique(lines: list[str]) -> bool:
        excerpt = "\n".join(lines)
        file_text = f"{before}\n"
        return bool(excerpt.strip()) and file_text.find(excerpt) == file_text.rfind(excerpt)

    while len(new_lines) > 1 and old_lines[-1] == new_lines[-1] and is_unique(old_lines[:-1]):
        old_lines = old_lines[:-1]
        new_lines = new_lines[:-1]
    while len(new_lines) > 1 and old_lines[0] == new_lines[0] and is_unique(old_lines[1:]):
        old_lines = old_lines[1:]
        new_lines = new_lines[1:]
    return {"path": path, "old": "\n".join(old_lines), "new": "\n".join(new_lines)}


def _normalize_lines(lines: list[str]) -> list[str]:
    return [line.rstrip() for line in lines if line.strip()]
