"""`msprobe dump`: runs an unedited program under the probe."""
