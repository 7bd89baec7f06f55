"""A copy of a script of release 0.3 imports this. It then runs as it does alone, or shows this message."""

raise ImportError(
    "this script is of release 0.3, and the package is newer. For its own package, run in this project's clone: "
    "git worktree add ../release-0.3 d9d95c8 && pip install ../release-0.3"
)
