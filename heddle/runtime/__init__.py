"""What every part stands on: errors, settings' rules, files, the host and the ranks."""
