"""From records to verdicts: `compare`, `check` and `overflow` have a folder each, and share the files here.

It never imports capture, and imports torch only to replay.
"""
