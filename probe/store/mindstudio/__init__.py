"""mindstudio-probe's dumps, read only, behind the interface of our own step files."""
