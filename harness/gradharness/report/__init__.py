"""Results for people and for other programs: terminal text, JSON, HTML and Markdown."""
