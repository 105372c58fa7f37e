"""What the tool and the runtime share: layouts, precisions, tags, and what this machine would run.

The tool reaches the runtime only through this package. It is not part of the public API.
"""
