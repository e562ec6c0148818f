"""Speed and size, beside mindstudio-probe. Run `make bench` on an otherwise idle machine."""
