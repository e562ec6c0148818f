"""Records to typed results. Never imports capture, and imports torch only to replay."""
