"""Sees every collective as it starts and as its result becomes ready, without ever waiting or communicating."""
