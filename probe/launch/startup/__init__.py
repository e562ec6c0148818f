"""What every Python process of a job runs as it starts. `msprobe dump` puts this folder on PYTHONPATH."""
