"""Every patch on torch, which is how a call is noticed. Hooks tell listeners what happens, and know nothing of records.

To be told, subclass `listeners.Listener` and pass it to `install.listen`. This file imports nothing, so that the
monitor can use `patches` where torch is not installed.
"""
