"""The results as Markdown. Nothing here measures, or needs a peer to be installed."""
